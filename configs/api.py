"""The HTTP server's settings."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from corelm.configs.chat import ChatConfig
from corelm.configs.errors import StartError
from corelm.configs.flag import flag
from corelm.configs.flag_values import name_list

LOG_LEVELS = ("critical", "error", "warning", "info", "debug", "trace")


@dataclass(frozen=True, kw_only=True)
class ApiConfig:
    host: str = flag("127.0.0.1", "0.0.0.0 serves other machines too")
    port: int = flag(8000)
    uds: str | None = flag(None, "a Unix socket, in place of host and port", metavar="PATH")
    api_key: Sequence[str] = flag(
        (), "needed on all but /, /health and /metrics", secret=True, nargs="+", metavar="KEY"
    )
    allowed_origins: Sequence[str] = flag(
        (), "a list, for CORS; default: none", type=name_list, metavar="JSON"
    )
    allowed_methods: Sequence[str] = flag(("*",), "default: all", type=name_list, metavar="JSON")
    allowed_headers: Sequence[str] = flag(("*",), "default: all", type=name_list, metavar="JSON")
    allow_credentials: bool = flag(False, "for CORS")
    root_path: str = flag("", "the prefix that a proxy strips", metavar="PATH")
    ssl_certfile: str | None = flag(None, metavar="FILE")
    ssl_keyfile: str | None = flag(None, metavar="FILE")
    ssl_ca_certs: str | None = flag(None, "who may sign clients' certificates", metavar="FILE")
    ssl_cert_reqs: int = flag(0, "2 requires a client certificate", choices=(0, 1, 2))
    ssl_ciphers: str | None = flag(None, "in OpenSSL's format", metavar="LIST")
    max_num_queued_reqs: int = flag(4096, "the most requests that may be open at once")
    shutdown_timeout: float = flag(25, "for open requests, after SIGTERM", metavar="SECONDS")
    uvicorn_log_level: str = flag("info", choices=LOG_LEVELS)
    disable_uvicorn_access_log: bool = flag(False)
    enable_request_id_headers: bool = flag(False, "answer with X-Request-Id")
    enable_force_include_usage: bool = flag(False, "put usage on every chunk")
    return_tokens_as_token_ids: bool = flag(False, "write token_id:N in logprobs")
    response_role: str = flag("assistant", "the role of chat replies", metavar="ROLE")
    chat: ChatConfig = field(default_factory=ChatConfig)
    # Only environment variables set these.
    keep_alive_seconds: int = 5
    skip_model_name_validation: bool = False

    def __post_init__(self) -> None:
        if not all(key.strip() for key in self.api_key):
            raise StartError("--api-key or VLLM_API_KEY is empty: give a key, or leave it unset")
        if self.max_num_queued_reqs < 1:
            raise StartError("--max-num-queued-reqs must be at least 1")
        if not self.shutdown_timeout >= 0:
            raise StartError("--shutdown-timeout must be at least 0")

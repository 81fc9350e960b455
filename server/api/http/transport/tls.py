"""The TLS settings, which are checked before the model loads."""

import ssl
from typing import Any

from corelm.configs.api import ApiConfig
from corelm.configs.errors import StartError


def tls_options(settings: ApiConfig) -> dict[str, Any]:
    """For uvicorn, and empty without TLS. An empty file name counts, so that it is refused."""
    options = {name: value for name, value in vars(settings).items() if name.startswith("ssl_")}
    return options if any(value not in (None, 0) for value in options.values()) else {}


def check_tls(settings: ApiConfig) -> None:
    def refuse_to_ask() -> str:
        raise StartError("--ssl-keyfile is encrypted: decrypt it, as with `openssl pkey`")

    if not tls_options(settings):
        return
    if not settings.ssl_certfile:
        raise StartError("TLS needs a certificate: give --ssl-certfile")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        flag = "--ssl-certfile and --ssl-keyfile"
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile, refuse_to_ask)
        if settings.ssl_ca_certs or settings.ssl_cert_reqs:
            flag = "--ssl-ca-certs"
            context.load_verify_locations(settings.ssl_ca_certs or "")
        flag = "--ssl-ciphers"
        context.set_ciphers(settings.ssl_ciphers or "DEFAULT")
    except OSError as error:
        raise StartError(f"cannot use {flag}: {error}") from error

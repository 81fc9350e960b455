"""The rest of vLLM's command line: config files, dotted flags, and flags with no setting here.

Each flag without a setting is either refused, or ignored with a line in the log.
"""

import argparse
import json
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from corelm.configs.errors import StartError
from corelm.configs.flag_values import json_object
from corelm.server.cli.config_file import Actions, config_file_words
from corelm.server.cli.other_servers import refuse_foreign_flags

logger = logging.getLogger(__name__)

# A command line with one of these, or with a flag that is not ours, is parsed here.
NEED_REVIEW = {"--config", "--compilation-config", "-cc"}
GPU_ONLY, ALWAYS_ON = "it has no meaning here", "that is always on"
# Accepted with a line in the log. A final "=" marks a flag that takes a value.
IGNORED = {
    GPU_ONLY: """--tensor-parallel-size= --pipeline-parallel-size= --data-parallel-size=
        --gpu-memory-utilization= --device-memory-utilization= --swap-space= --cpu-offload-gb=
        --distributed-executor-backend= --attention-backend= --device= --max-seq-len-to-capture=
        --max-cudagraph-capture-size= --api-server-count= --optimization-level=
        --limit-mm-per-prompt= --disable-custom-all-reduce --async-scheduling
        --enable-expert-parallel --language-model-only --disable-cascade-attn --enable-sleep-mode
        --disable-frontend-multiprocessing --cudagraph-capture-sizes= --cudagraph-metrics
        --data-parallel-size-local= --decode-context-parallel-size= --all2all-backend=
        --moe-backend= --linear-backend= --mamba-backend= --gdn-prefill-backend= --device-ids=
        --enable-flashinfer-autotune --enable-eplb --enable-dbo --performance-mode= --model-impl=
        --num-gpu-blocks-override= --disable-hybrid-kv-cache-manager --kv-sharing-fast-prefill
        --max-parallel-loading-workers= --safetensors-load-strategy= --use-tqdm-on-load
        --renderer-num-workers= --skip-mm-profiling --mm-processor-cache-gb= --mm-encoder-tp-mode=
        --mm-processor-cache-type= --mm-processor-kwargs= --media-io-kwargs= --code-revision=
        --allowed-local-media-path= --ignore-patterns=""",
    "each token is sent as it comes": "--stream-interval=",
    "there are no documentation pages, only /openapi.json": """--disable-fastapi-docs
        --enable-offline-docs""",
    "prefixes are compared whole": "--prefix-caching-hash-algo=",
    "steps are sized to the machine's speed": "--long-prefill-token-threshold=",
    "it binds GPU workers; set VLLM_CPU_OMP_THREADS_BIND to choose cores": """--numa-bind
        --no-numa-bind""",
    ALWAYS_ON: """--enable-auto-tool-choice --enable-chunked-prefill
        --enable-prompt-tokens-details --enable-tokenizer-info-endpoint""",
    "grammars run on llguidance": "--guided-decoding-backend=",
    "blocks hold 32 tokens": "--block-size=",
    "a model's own code is never run": "--trust-remote-code",
    "the log has one line a request, and /metrics the rest": """--enable-log-requests
        --disable-log-requests --disable-log-stats --max-log-len= --enable-log-outputs
        --enable-log-deltas --log-error-stack --disable-access-log-for-endpoints=
        --aggregate-engine-logging --enable-server-load-tracking --enable-mfu-metrics
        --kv-cache-metrics --enable-logging-iteration-details""",
}
# These would change results, so only the values listed are accepted.
RESTRICTED = {
    "--load-format": ["auto", "safetensors", "gguf"],
    "--logprobs-mode": ["raw_logprobs"],
    "--tokenizer-mode": ["auto", "hf"],
    "--config-format": ["auto", "hf"],
    "--runner": ["auto", "generate", "pooling"],
    "--convert": ["auto", "none", "embed"],
    "--task": ["auto", "generate", "embed", "embedding", "score"],
    "--scheduling-policy": ["fcfs"],
    "--chat-template-content-format": ["auto", "string"],
}
ASK_FOR_POOLING = ("pooling", "embed", "embedding", "score")  # of those values
LORA_FLAGS = """--enable-lora --lora-modules --max-loras --max-lora-rank --max-cpu-loras
    --lora-dtype --lora-extra-vocab-size --fully-sharded-loras""".split()  # noqa: SIM905
REFUSED = """--trust-request-chat-template
    --skip-tokenizer-init --tokenizer-revision --logits-processors --middleware --tool-parser-plugin
    --enable-prompt-embeds --kv-transfer-config""".split()  # noqa: SIM905
REFUSED += LORA_FLAGS
SERVE_THE_ADAPTER = "give the adapter's folder or name as the model, and it is merged into its base"
IGNORED_GRAMMAR_KEYS = {"backend", "disable_any_whitespace"}
SHORT_NAMES = {
    "--tensor-parallel-size": ["-tp"],
    "--pipeline-parallel-size": ["-pp"],
    "--data-parallel-size": ["-dp"],
    "--optimization-level": ["-O"],
}
IGNORED_FLAGS = {flag: reason for reason, flags in IGNORED.items() for flag in flags.split()}
IGNORED_FLAGS |= {
    f"--no-{switch[2:]}": "there is no such switch here"
    for switch in (*IGNORED_FLAGS, *REFUSED)
    if switch.startswith(("--enable", "--disable", "--trust", "--async", "--skip", "--use"))
    and not switch.endswith("=")
}


def parse_command_line(
    parser: argparse.ArgumentParser, actions: Actions, argv: Sequence[str]
) -> argparse.Namespace:
    """Adds flags to the parser. `actions` is its live table of them."""
    _add_flags(parser)
    names = (word.partition("=")[0] for word in argv)
    refuse_foreign_flags([name for name in names if name not in actions])
    argv = _merge_dotted_flags(actions, argv)
    flags = parser.parse_args(argv)
    names_model, words = flags.model_tag and not flags.model, list[str]()
    for name in flags.config or ():
        if not name:  # the file that was meant may hold the API key
            parser.error("--config is empty: name a file, or leave it out")
        try:
            words += config_file_words(Path(name).expanduser(), actions, parser.prog)
            words.append(f"--config={name}")  # or a list in the file would consume the model's name
            flags = parser.parse_args([*words, *argv])
        except StartError as error:
            raise StartError(f"{name}: {error}") from error
    if names_model:
        flags.model = None  # the command line's model wins
    _review_flags(flags)
    return flags


def _add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--hf-token", nargs="?", const="", help=argparse.SUPPRESS)
    levels = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")
    parser.add_argument("--log-level", type=str.upper, choices=levels, help=argparse.SUPPRESS)
    parser.add_argument("--structured-outputs-config", type=json.loads, help=argparse.SUPPRESS)
    for flag in (*IGNORED_FLAGS, *RESTRICTED, *REFUSED):
        name = flag.rstrip("=")
        kind: dict[str, Any] = {"nargs": "*"} if flag in REFUSED else {}
        if flag in IGNORED_FLAGS and flag == name:
            kind = {"action": "store_const", "const": True}
        parser.add_argument(
            name, *SHORT_NAMES.get(name, ()), dest=name, help=argparse.SUPPRESS, **kind
        )


def _review_flags(flags: argparse.Namespace) -> None:
    if flags.log_level:
        logging.getLogger("corelm").setLevel(flags.log_level)
    for flag, value in [*vars(flags).items()]:
        if value is None:
            continue
        if flag in LORA_FLAGS:
            raise StartError(f"{flag} is not implemented: {SERVE_THE_ADAPTER}")
        if flag in REFUSED:
            raise StartError(f"{flag} is not implemented: leave it out")
        if flag in RESTRICTED and value.lower() not in RESTRICTED[flag]:
            raise StartError(
                f"{flag} {value} is not implemented: use {' or '.join(RESTRICTED[flag])}"
            )
        if flag in RESTRICTED and value.lower() in ASK_FOR_POOLING:
            flags.pooler_config = getattr(flags, "pooler_config", None) or {}
        if reason := IGNORED_FLAGS.get(flag) or IGNORED_FLAGS.get(f"{flag}="):
            logger.info("Ignoring %s: %s.", flag, reason)
    if (grammars := flags.structured_outputs_config) is not None:
        if not isinstance(grammars, dict) or grammars.keys() - IGNORED_GRAMMAR_KEYS:
            raise StartError("--structured-outputs-config is not implemented: leave it out")
        logger.info("Ignoring --structured-outputs-config: grammars run on llguidance.")
    if flags.hf_token:
        os.environ["HF_TOKEN"] = flags.hf_token
    for key in [key for key in flags.compilation_config or () if "cudagraph" in key]:
        logger.info("Ignoring %s in --compilation-config: %s.", key, GPU_ONLY)
        del flags.compilation_config[key]


def _merge_dotted_flags(actions: Actions, argv: Sequence[str]) -> list[str]:
    """`--flag.a.b=1` sets one key of a JSON flag, and `--flag.a+=x,y` adds to a list."""
    plain: list[str] = []
    merged: dict[str, Any] = {}
    words = iter(argv)
    for word in words:
        dotted = re.fullmatch(r"(-cc|--[a-z-]+)\.([\w.-]+)(\+?)(?:=(.*))?", word, re.DOTALL)
        if not dotted:
            plain.append(word)
            continue
        flag, path, adds, text = dotted.groups()
        text = next(words, "") if text is None else text
        flag = "--compilation-config" if flag == "-cc" else flag
        action = actions.get(flag)
        if action and action.help != argparse.SUPPRESS and action.type is not json_object:
            raise StartError(f"{flag} does not take JSON, so it has no dotted keys")
        *parents, key = f"{flag}.{path.replace('-', '_')}".split(".")
        target = merged
        try:
            for parent in parents:
                target = target.setdefault(parent, {})
            target[key] = target.get(key, []) + text.split(",") if adds else _json_or_text(text)
        except (TypeError, AttributeError) as error:
            raise StartError(f"{word} conflicts with an earlier flag: keep one") from error
    given = {word.split("=")[0].replace("-cc", "--compilation-config") for word in plain}
    if both := given & merged.keys():
        raise StartError(f"give {min(both)} as JSON or by dotted keys, not both")
    return plain + [f"{flag}={json.dumps(value)}" for flag, value in merged.items()]


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text

"""Turns the hub client's errors into one line that says what to change."""

from huggingface_hub import constants
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from corelm.configs.errors import first_line


def explain_download_error(error: Exception, model: str, revision: str | None, wanted: str) -> str:
    if ":" in model and "//" not in model:
        return (
            f"{model} looks like a name in Ollama's library: give the model's name on Hugging "
            "Face, as in HuggingFaceTB/SmolLM2-135M-Instruct, or a folder"
        )
    match error:
        case RemoteEntryNotFoundError():
            return (
                f"{model} has no {wanted}: give a model in transformers' format, "
                "or a GGUF file's tag, as in OWNER/REPO:Q4_K_M"
            )
        case GatedRepoError():
            return f"{model} is gated: accept its terms on the hub and set HF_TOKEN"
        case RevisionNotFoundError():
            return f"{model} has no revision {revision}: check --revision"
        case RepositoryNotFoundError() | HFValidationError():
            return (
                f"{model} is neither a folder nor a model on the hub: "
                "check the name, or set HF_TOKEN"
            )
    if constants.HF_HUB_OFFLINE:
        return f"{model} is not cached: unset HF_HUB_OFFLINE to download it"
    return f"cannot download {model}: {_cause_and_advice(error)}"


def _cause_and_advice(error: Exception) -> str:
    # The client reports most failed look-ups as a lost connection, with the real fault as cause.
    is_lookup = isinstance(error, LocalEntryNotFoundError)
    cause = (error.__cause__ or error) if is_lookup else error
    if isinstance(cause, HfHubHTTPError):
        status = cause.response.status_code
        is_passing = status == 429 or status >= 500
        advice = "try later" if is_passing else "check HF_TOKEN, HF_ENDPOINT and any proxy"
        return f"{constants.ENDPOINT} answered {status}; {advice}, or give a folder"
    advice = "start again"
    if is_lookup:
        advice = f"we cannot reach {constants.ENDPOINT}; check the network, or give a folder"
    elif isinstance(error, OSError) and error.errno:
        advice = "make room in the cache, or set --download-dir to a folder that can be written"
    return f"{first_line(cause).rstrip('.')}; {advice}"

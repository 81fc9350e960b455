"""The errors that users cause. Each message is one line that says what to change."""


class StartError(ValueError):
    """The model or the settings cannot be served."""


class EncoderError(StartError):
    """A decoder was wanted."""

    def __init__(self, model: str) -> None:
        super().__init__(f"{model} is an encoder: only serve, run-batch and LLM take one")


class RequestError(ValueError):
    """One request cannot be served. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param = param
        self.status = status


class PromptTooLongError(RequestError):
    """Clients know it by its wording or its code, which each API gives in its own way."""

    def __init__(self, tokens: int, context: int, is_estimate: bool = False) -> None:
        self.tokens, self.context = tokens, context
        super().__init__(
            f"This model's maximum context length is {context} tokens. However, your prompt has "
            f"{'about ' * is_estimate}{tokens} tokens, and the reply needs room too. Shorten it, "
            "or raise --max-model-len.",
            "prompt",
        )


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit in one of ours."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    # A line that ends in a colon only introduces the cause.
    return " ".join(line.strip() for line in lines[: 2 if lines[0].endswith(":") else 1])


def not_implemented(option: str) -> StartError:
    return StartError(f"config.json asks for {option}, which is not implemented")

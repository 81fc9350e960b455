"""The errors that users cause. Each message is one line that says what to change."""


class StartError(ValueError):
    """The model or the settings cannot be served."""


class RequestError(ValueError):
    """One request cannot be served. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param = param
        self.status = status


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit in one of ours."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    # A line that ends in a colon only introduces the cause.
    return " ".join(line.strip() for line in lines[: 2 if lines[0].endswith(":") else 1])


def not_implemented(option: str) -> StartError:
    return StartError(f"config.json asks for {option}, which is not implemented")

"""Reads a request's body, and refuses one that is too large or too deep before it is parsed."""

import numpy as np
from starlette.requests import Request

from corelm.configs.errors import RequestError
from corelm.server.api.http.queue_limits import Ticket

MAX_BODY_BYTES = 32 << 20  # as Anthropic's: an agent's history keeps its pictures
MAX_DEPTH = 100
MAX_VALUES = 1_000_000
MAX_CONTAINERS = 100_000
# The memory that a body takes, raw and parsed, for each byte, value, and object or array.
BYTE_COST, VALUE_COST, CONTAINER_COST = 3, 48, 400
NOT_MARKS = bytes(set(range(256)) - set(b'"[]{},'))


async def read_body(request: Request, ticket: Ticket) -> bytes:
    _check_size(int(request.headers.get("content-length", 0)))
    received = bytearray()
    async for part in request.stream():
        _check_size(len(received) + len(part))
        ticket.charge(BYTE_COST * len(part))
        received += part
    body = bytes(received)
    if b"\0" in body:  # the JSON parser accepts UTF-16 too, which `measure` cannot read
        raise RequestError("the body holds a zero byte: send JSON in UTF-8")
    values, containers, depth = measure(body)
    for what, count, most in (
        ("levels of nesting", depth, MAX_DEPTH),
        ("values", values, MAX_VALUES),
        ("objects and arrays", containers, MAX_CONTAINERS),
    ):
        if count > most:
            raise RequestError(f"a body has at most {most} {what}, and this has {count}: send less")
    ticket.charge(VALUE_COST * values + CONTAINER_COST * containers)
    return body


def measure(json_text: bytes) -> tuple[int, int, int]:
    """Counts the values (roughly), the objects and arrays, and the depth, from the punctuation."""
    unescaped = json_text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, NOT_MARKS), np.uint8)
    marks = marks[~np.logical_xor.accumulate(marks == ord('"'))]  # those outside strings
    opens, closes = ((marks == a) | (marks == b) for a, b in (b"[{", b"]}"))
    depths = (opens.view(np.int8) - closes)[: 4 * MAX_VALUES].cumsum(dtype=np.int32)
    commas, containers = (int(np.count_nonzero(kind)) for kind in (marks == ord(","), opens))
    return commas + containers, containers, int(depths.max(initial=0))


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise RequestError(f"a body is at most {MAX_BODY_BYTES} bytes: send less", status=413)

"""The server's socket. It is bound before the model loads, and listens once the model is ready."""

import socket

from corelm.configs.errors import StartError

TCP_NOTSENT_LOWAT = 25  # Linux's number. The socket module of conda's Python lacks the name.


def bind_tcp(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Otherwise the kernel would buffer megabytes for a client that has stopped reading.
    listener.setsockopt(socket.IPPROTO_TCP, TCP_NOTSENT_LOWAT, 64 << 10)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        raise StartError(f"cannot use {host}:{port} ({error}): change --host or --port") from error
    return listener


def listen(listener: socket.socket, backlog: int, has_tls: bool) -> str:
    """Opens the port, and returns its address."""
    try:
        listener.listen(backlog)
    except OSError as error:
        raise StartError(
            "another server took the port while this one loaded: change --port"
        ) from error
    if listener.family == socket.AF_UNIX:
        return f"unix:{listener.getsockname()}"
    host, port = listener.getsockname()[:2]
    host = f"[{host}]" if ":" in host else host
    return f"{'https' if has_tls else 'http'}://{host}:{port}"

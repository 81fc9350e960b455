"""The server's socket. Its faults are found before the model loads; nothing listens until then."""

import errno
import socket
import ssl
from pathlib import Path

from corelm.configs.api import ApiConfig
from corelm.configs.errors import StartError


def check_tls(settings: ApiConfig) -> None:
    def refuse_to_ask() -> str:
        raise StartError("--ssl-keyfile is encrypted: decrypt it, as with `openssl pkey`")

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


def bind_tcp(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Else the system would take in megabytes for a client that has stopped reading.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 64 << 10)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        raise StartError(f"cannot use {host}:{port} ({error}): change --host or --port") from error
    return listener


def bind_unix(path: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            if path.is_socket() and probe.connect_ex(str(path)) == errno.ECONNREFUSED:
                path.unlink()  # left by a server that has ended
        listener.bind(str(path))
    except OSError as error:
        raise StartError(f"cannot use {path} ({error}): change --uds") from error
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

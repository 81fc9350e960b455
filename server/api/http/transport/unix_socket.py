"""The server's socket under --uds."""

import errno
import socket
from pathlib import Path

from corelm.configs.errors import StartError


def bind_unix(name: str) -> socket.socket:
    path, listener = Path(name), socket.socket(socket.AF_UNIX)
    try:
        with socket.socket(socket.AF_UNIX) as probe:
            if path.is_socket() and probe.connect_ex(str(path)) == errno.ECONNREFUSED:
                path.unlink()  # left by a server that has ended
        listener.bind(str(path))
    except OSError as error:
        raise StartError(f"cannot use {path} ({error}): change --uds") from error
    return listener

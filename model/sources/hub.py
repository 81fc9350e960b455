"""Downloads from the Hugging Face hub."""

import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import (
    get_session,
    hf_hub_download,
    hf_hub_url,
    list_repo_files,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from corelm.configs.errors import StartError
from corelm.model.sources.hub_errors import explain_download_error

BAR_DELAY_SECONDS = 2
PEEK_BYTES, PEEK_SECONDS = 4096, 10


class LateBar(tqdm):
    """Shows only if something takes a while, and so not for files that are cached."""

    def __init__(self, *args: Any, **options: Any) -> None:
        self._due = time.time() + BAR_DELAY_SECONDS
        super().__init__(*args, **options | {"delay": BAR_DELAY_SECONDS})  # type: ignore[no-untyped-call]

    def refresh(self, *args: Any, **options: Any) -> Any:
        return time.time() > self._due and super().refresh(*args, **options)


def download_one(model: str, revision: str | None, cache_dir: str | None, name: str) -> Path:
    """The file's folder is named for its commit. A mirror's index may name one that it lacks."""
    try:
        return Path(hf_hub_download(model, name, revision=revision, cache_dir=cache_dir))
    except Exception as error:  # the hub's client raises from several unrelated families
        raise StartError(explain_download_error(error, model, revision, name)) from error


def first_bytes(model: str, revision: str | None, cache_dir: str | None, name: str) -> bytes:
    """Empty if the file is cached, or on any failure, which its download will explain."""
    with suppress(Exception):
        if not try_to_load_from_cache(model, name, cache_dir, revision):
            headers = build_hf_headers() | {"Range": f"bytes=0-{PEEK_BYTES - 1}"}
            url = hf_hub_url(model, name, revision=revision)
            with get_session().stream("GET", url, headers=headers, timeout=PEEK_SECONDS) as reply:
                return next(reply.raise_for_status().iter_bytes(PEEK_BYTES))
    return b""


def list_files(model: str, revision: str | None, cache_dir: str | None) -> list[str]:
    """Without the hub, those that are cached."""
    try:
        return list_repo_files(model, revision=revision)
    except Exception as error:
        with suppress(OSError, ValueError):
            cached = partial(snapshot_download, local_files_only=True, allow_patterns=[])
            folder = Path(cached(model, revision=revision, cache_dir=cache_dir))
            return [str(path.relative_to(folder)) for path in folder.rglob("*")]
        raise StartError(explain_download_error(error, model, revision, "files")) from error


def download_all(model: str, commit: str, cache_dir: str | None, wanted: list[str]) -> None:
    try:
        snapshot_download(
            model, revision=commit, cache_dir=cache_dir, allow_patterns=wanted, tqdm_class=LateBar
        )
    except Exception as error:
        raise StartError(
            explain_download_error(error, model, commit, "whole checkpoint")
        ) from error

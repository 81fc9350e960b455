"""A model's files, in a folder or on the hub."""

import json
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_hexdigest

from corelm.configs.errors import StartError, first_line

CONFIG_FILES = [
    "config.json",
    "generation_config.json",
    *("modules.json", "[0-9]_*/config.json", "*sentence_*.json"),  # sentence-transformers'
]
TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
]
SMALL_FILES = CONFIG_FILES + TOKENIZER_FILES
# Needed only where there is no tokenizer.json, so a cache that lacks them is usable.
VOCABULARY_FILES = ["vocab.json", "merges.txt", "tokenizer.model"]
# What peft, AutoGPTQ and AutoAWQ may write beside config.json, or in its place.
SIDE_CONFIGS = ["adapter_config.json", "quantize_config.json", "quant_config.json"]
USE_UNQUANTIZED = (
    "use the model's unquantized safetensors checkpoint, and make it small with --quantization or "
    "`corelm quantize`"
)
Remember = Callable[..., Any]  # as PreparedCache.remember


def compute_now(item: str, compute: Callable[..., Any], *inputs: Any) -> Any:
    return compute(*inputs)


class ModelFiles:
    def __init__(
        self,
        name: str,
        revision: str | None = None,
        download_dir: str | None = None,
        overrides: Mapping[str, Any] | None = None,
        remember: Remember = compute_now,
    ) -> None:
        """With `remember`, a source can keep what is slow to read for the next start."""
        self.overrides = overrides or {}  # from --hf-overrides, which may name an adapter's base
        self.remember = remember
        self.name, self.revision, self.download_dir = name, revision, download_dir
        self.path = Path(name).expanduser()
        self.is_local = name.startswith(("/", ".", "~")) or os.access(self.path, os.F_OK)
        self._has_commit = False
        if self.is_local and revision:
            raise StartError(f"--revision applies to hub models, but {name} is a folder: drop it")

    @cached_property
    def config(self) -> dict[str, Any]:
        """config.json, which is all that this downloads."""
        if self.is_local:
            _list_readable(self.path, SMALL_FILES)
        return read_json(self._folder_with("config.json") / "config.json")

    def side_config(self, name: str) -> dict[str, Any] | None:
        """One of SIDE_CONFIGS, if the model has it."""
        return read_json(self.path / name) if name in self._side_configs else None

    @cached_property
    def _side_configs(self) -> set[str]:
        if not self.is_local:
            from corelm.model.sources.hub import download_all

            try:
                _ = self.config
            except StartError as error:
                try:
                    self._folder_with("adapter_config.json")
                except StartError:
                    raise error from error.__cause__
            wanted = [*SIDE_CONFIGS, "config.json"]  # the hub's client warns if nothing matches
            download_all(self.name, self.path.name, self.download_dir, wanted)
        return {path.name for path in _list_readable(self.path, SIDE_CONFIGS)}

    def download(self, weight_files: Sequence[str] = ()) -> Path:
        """The folder with the small files, and with those that match the patterns."""
        folder = self._folder_with("config.json" if weight_files else "tokenizer_config.json")
        if not self.is_local:
            from corelm.model.sources.hub import download_all

            download_all(self.name, folder.name, self.download_dir, [*SMALL_FILES, *weight_files])
            if not (folder / "tokenizer.json").exists():
                download_all(self.name, folder.name, self.download_dir, VOCABULARY_FILES)
        _list_readable(folder, [*SMALL_FILES, *VOCABULARY_FILES, *weight_files])
        return folder

    @cached_property
    def names(self) -> list[str]:
        """Of all its files. A folder's are listed one subfolder deep."""
        if self.is_local:
            paths = [*_list_readable(self.path, ()), *self.path.glob("*/*")]
            return [str(path.relative_to(self.path)) for path in paths]
        from corelm.model.sources.hub import list_files

        return list_files(self.name, self.revision, self.download_dir)

    def peek(self, file: str) -> bytes:
        """The start of a file that has yet to be downloaded, and else nothing."""
        if self.is_local:
            return b""
        from corelm.model.sources.hub import first_bytes

        return first_bytes(self.name, self.revision, self.download_dir, file)

    def fetch(self, file: str) -> Path:
        """Downloads only that."""
        if self.is_local:
            return (self.path / file).absolute()
        from corelm.model.sources.hub import download_one

        revision = self.path.name if self._has_commit else self.revision
        path = download_one(self.name, revision, self.download_dir, file)
        self.path, self._has_commit = path.parents[file.count("/")], True
        return path

    def _folder_with(self, file: str) -> Path:
        """The hub is asked once, so that all files are of one commit."""
        if self.is_local and not self.path.is_dir():
            raise StartError(
                f"{self.name} is not a folder: give the folder that holds config.json, "
                "or a GGUF file"
            )
        if not self.is_local and not self._has_commit:
            from corelm.model.sources.hub import download_one  # slow to import

            self.path = download_one(self.name, self.revision, self.download_dir, file).parent
            self._has_commit = True
        return self.path


def small_files(folder: Path) -> list[Path]:
    """All that it holds of a model but the weights."""
    return sorted(path for name in SMALL_FILES + VOCABULARY_FILES for path in folder.glob(name))


def _list_readable(folder: Path, wanted: Sequence[str]) -> list[Path]:
    """Refuses a wanted file that we may not read, which some of its readers would call missing."""
    try:
        paths = [*folder.iterdir()] if folder.is_dir() else []
        for path in paths:
            if any(map(path.match, wanted)) and path.is_file():
                path.open("rb").close()
    except PermissionError as error:
        raise StartError(
            f"user id {os.geteuid()} may not read {error.filename}: change its permissions"
        ) from error
    return paths


def file_stamps(paths: Iterable[Path]) -> list[tuple[object, ...]]:
    """Any later write changes these, even one that puts the time of modification back."""
    stats = {path.resolve(): path.stat() for path in paths if path.is_file()}
    for stat in stats.values():
        # A write within the same tick of the file system's clock would not show.
        tick = 0.02 if stat.st_ctime_ns % 10**9 else 2
        time.sleep(min(tick, max(0, stat.st_ctime + tick - time.time())))
    return [
        (str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, _sample(path))
        for path, stat in stats.items()
    ]


def _sample(path: Path) -> str:
    """A hash of pieces from all over it. A read-only image may give every file the same times."""
    with suppress(OSError):  # its reader will report the error
        return xxh3_128_hexdigest(spread_pieces(path, 64, 4096))
    return ""


def spread_pieces(path: Path, count: int, length: int) -> bytes:
    """`count` pieces of a file, evenly spaced from its start."""
    size = path.stat().st_size
    with path.open("rb") as file:
        return b"".join(os.pread(file.fileno(), length, size * i // count) for i in range(count))


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise StartError(f"cannot read {path}: {first_line(error)}") from error
    if not isinstance(content, dict):
        raise StartError(f"{path} must hold a JSON object")
    return content

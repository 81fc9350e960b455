"""`corelm cache`."""

import time
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from corelm.configs.engine import EngineConfig
from corelm.configs.errors import StartError
from corelm.configs.machine import MIB
from corelm.model.prepared.cache import full_name
from corelm.model.prepared.file import read_header
from corelm.model.prepared.folder import cache_files, cache_folder
from corelm.server.cli.flags import Parser


def main(argv: Sequence[str]) -> None:
    about = "List or delete the prepared weights that make a second start fast."
    parser = Parser("corelm cache", description=about, allow_abbrev=False)
    parser.add_argument("action", nargs="?", choices=("list", "clear"), help="default: list")
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help="only those that have this in their name"
    )
    others = [field.name for field in fields(EngineConfig) if field.name != "cache_dir"]
    parser.add_settings("engine", EngineConfig, without=others)
    flags = parser.parse_args([word.replace("--cache_dir", "--cache-dir") for word in argv])
    if not (folder := cache_folder(flags.cache_dir)):
        print("The cache is off. Name a folder with --cache-dir.")
        return
    files = {path: (_label(path), stat) for path, stat in cache_files(folder).items()}
    wanted = flags.model or ""
    names = wanted, full_name(wanted)
    files = {path: own for path, own in files.items() if any(name in own[0] for name in names)}
    total = sum(stat.st_size for _, stat in files.values()) / MIB
    if flags.action == "clear":
        try:
            for path in files:
                path.unlink(missing_ok=True)
        except OSError as error:
            raise StartError(f"cannot delete {error.filename}: {error.strerror}") from error
        print(f"Deleted {total:,.0f} MiB from {folder}.")
        return
    for label in dict.fromkeys(label for label, _ in reversed(files.values())):
        stats = [stat for own, stat in files.values() if own == label]
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(stats[-1].st_mtime))
        print(f"{sum(stat.st_size for stat in stats) / MIB:8,.0f} MiB  used {used}  {label}")
    print(f"{total:8,.0f} MiB in {folder}")


def _label(path: Path) -> str:
    try:
        with path.open("rb") as file:
            label = read_header(file).label
    except (OSError, ValueError):
        return "(unfinished, damaged or another user's)"
    return label if label.isprintable() else ascii(label)

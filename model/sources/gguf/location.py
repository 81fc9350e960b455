"""Finds the GGUF file that a name stands for: a file, or one of a folder's or a repository's."""

import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from corelm.configs.errors import StartError
from corelm.model.sources.files import ModelFiles
from corelm.model.sources.gguf.architectures import find_architecture
from corelm.model.sources.gguf.header import MAGIC

PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
TAGGED = re.compile(r"(.+):([\w./-]+)")
NO_MODEL = re.compile(r"mmproj|imatrix\.gguf$|^(imatrix|mtp)[-_.]", re.IGNORECASE)
TAG = re.compile(r"(UD-)?(?<![a-z0-9])([IT]?Q\d\w*|BF16|FP?16|FP?32|MXFP4\w*)", re.IGNORECASE)
# That key, the type of a string, its length in 8 bytes, and text. Writers put it first.
ARCHITECTURE = re.compile(rb"(?s)general\.architecture\x08\0{3}(.)\0{7}(.{255})")
DEFAULT_TAG = "Q4_K_M"


def split_tag(name: str) -> tuple[str, str]:
    """OWNER/REPO:TAG or FOLDER:TAG. Any other name has an empty tag."""
    match = None if os.access(Path(name).expanduser(), os.F_OK) else TAGGED.fullmatch(name)
    if not match or "://" in name:
        return name, ""
    is_place = "/" in match[1] or os.access(Path(match[1]).expanduser(), os.F_OK)
    return (match[1], match[2]) if is_place else (name, "")


def is_gguf(files: ModelFiles) -> bool:
    """A folder or a repository that also has safetensors is read as those, unless it has a tag."""
    if split_tag(files.name)[1] or files.name.lower().endswith(".gguf"):
        return True
    if files.is_local and os.path.isfile(files.path):  # noqa: PTH113  (it raises no error)
        return _starts_as_gguf(files.path)
    names = files.names if files.is_local or "gguf" in files.name.lower() else []
    has_safetensors = any(name.endswith(".safetensors") and "/" not in name for name in names)
    return bool(_models(names)) and not has_safetensors


def find_parts(files: ModelFiles) -> list[Path]:
    """All parts of the file, in order. Nothing else is downloaded."""
    name, tag = split_tag(files.name)
    if tag:
        files = ModelFiles(name, files.revision, files.download_dir)
    is_path = files.is_local or (not tag and name.lower().endswith(".gguf"))
    if is_path and not files.path.is_dir():
        return [files.path.absolute().with_name(part) for part in _parts(files.path.name)]
    parts = _parts(_choose(name, _models(files.names), tag))
    if stated := ARCHITECTURE.search(files.peek(parts[0])):
        find_architecture(stated[2][: stated[1][0]].decode(errors="replace"), name)
    return [*map(files.fetch, parts)]


def _starts_as_gguf(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return True  # reading its header will say why


def _parts(name: str) -> list[str]:
    if not (match := PART.search(name)) or not (count := int(match[1])):
        return [name]
    return [f"{name[: match.start()]}-{n + 1:05}-of-{count:05}.gguf" for n in range(count)]


def _models(names: Sequence[str]) -> list[str]:
    """A split file is named once, by its first part."""
    found = {_parts(name)[0] for name in names if name.lower().endswith(".gguf")}
    return sorted(name for name in found if not NO_MODEL.search(PurePosixPath(name).name))


def _choose(place: str, models: list[str], tag: str) -> str:
    if not models:
        raise StartError(f"{place} has no GGUF file of a model: check the name, or drop the tag")
    if len(models) == 1 and not tag:
        return models[0]
    wanted, tags = (tag or DEFAULT_TAG).upper(), {name: _tag_of(name) for name in models}
    exact = [name for name in models if wanted in (tags[name], name.upper())]
    found = exact or [name for name in models if tags[name] == f"UD-{wanted}"]
    if len(found) == 1:
        return found[0]
    problem = f"has {'several files' if found else 'no file'} for {wanted}"
    choices = ", ".join(found or sorted({tags[name] or name for name in models}))
    raise StartError(f"{place} {problem}: give {place}:TAG, with one of {choices}")


def _tag_of(name: str) -> str:
    """The last type that its path names."""
    return [*("", *(match[0].upper() for match in TAG.finditer(name)))][-1]

"""Writes a quantized checkpoint, so that its folder looks whole only once it is."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from corelm.configs.errors import StartError, first_line
from corelm.configs.machine import MIB
from corelm.model.sources.base import Shapes, Source
from corelm.model.sources.files import CONFIG_FILES, TOKENIZER_FILES, VOCABULARY_FILES
from corelm.model.sources.stored import METHOD, VERSION, checksum, checksum_of_all, stem
from corelm.ops.formats.codebook import Codes
from corelm.ops.formats.integer import Bytes
from corelm.ops.formats.scanned_head import ScannedHead

UNFINISHED = ".unfinished"  # the subfolder that holds the files until all are written
# transformers would load the folder with random matrices. It fails on this missing file instead.
NOT_FOR_TRANSFORMERS = "only-corelm-reads-these-weights.safetensors"
SHARD_BYTES = 256 * MIB  # a shard is held in memory until it is full


class CheckpointWriter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.total_bytes = 0
        self._pending: dict[str, Tensor] = {}
        self._files: dict[str, str] = {}  # by the tensor's name
        self._checksums: dict[str, int] = {}

    def add(self, name: str, tensor: Tensor) -> None:
        self._pending[name] = tensor.clone().contiguous()  # safetensors refuses shared memory
        self.total_bytes += tensor.nbytes
        self.make_room(SHARD_BYTES)

    def make_room(self, most_held: int = SHARD_BYTES // 4) -> None:
        if sum(tensor.nbytes for tensor in self._pending.values()) >= most_held:
            self._write_shard()

    def add_matrix(self, name: str, codes: Codes | Bytes) -> None:
        for key, tensor in codes._asdict().items():
            if tensor.numel():
                self.add(f"{stem(name)}.{key}", tensor)

    def add_stacked(self, shapes: Shapes, codes: Codes | Bytes) -> None:
        """`shapes` names the checkpoint's matrices whose rows `codes` stacks."""
        first = 0
        for name, (outputs, _) in shapes.items():
            self.add_matrix(name, codes.select(slice(first, first + outputs)))
            first += outputs

    def add_table(self, name: str, table: ScannedHead) -> None:
        self.add_matrix(name, table.scan.codes)
        self.add(f"{stem(name)}.fine", table.fine)
        self.add(f"{stem(name)}.centre", table.centre)

    def finish(self, source: Source, bits: int) -> None:
        """Adds the index, the source's tokenizer and template, and config.json."""
        if self._pending:
            self._write_shard()
        if len(shards := set(self._files.values())) == 1:
            (self.folder / shards.pop()).rename(self.folder / "model.safetensors")
        else:
            index = {"metadata": {"total_size": self.total_bytes}, "weight_map": self._files}
            (self.folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        origins = dict.fromkeys(CONFIG_FILES, source.folder)
        origins |= dict.fromkeys(TOKENIZER_FILES + VOCABULARY_FILES, source.tokenizer_folder)
        for pattern, origin in origins.items():
            for path in origin.glob(pattern):
                target = self.folder / path.relative_to(origin)
                target.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, target)
        if source.folder.is_file():
            generation = json.dumps(source.generation_config(), indent=2)
            (self.folder / "generation_config.json").write_text(generation + "\n")
        stated = {"quant_method": METHOD, "version": VERSION, "bits": bits}
        stated["crc32"] = checksum_of_all(self._checksums)
        config = source.config | {"quantization_config": stated}
        config["transformers_weights"] = NOT_FOR_TRANSFORMERS
        (self.folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")

    def _write_shard(self) -> None:
        name = f"model-{len(set(self._files.values())) + 1:05}.safetensors"
        checksums = {key: checksum(tensor) for key, tensor in self._pending.items()}
        save_file(
            self._pending, self.folder / name, {"format": "pt", "crc32": json.dumps(checksums)}
        )
        (self.folder / name).chmod(self.folder.stat().st_mode & 0o666)  # else it is private
        self._checksums |= checksums
        self._files |= dict.fromkeys(self._pending, name)
        self._pending = {}


@contextmanager
def new_checkpoint(folder: Path) -> Iterator[CheckpointWriter]:
    """The files move into `folder` when the block ends, and config.json moves last."""
    unfinished = folder / UNFINISHED
    try:
        with ExitStack() as cleanup:
            folder.mkdir(parents=True, exist_ok=True)
            cleanup.callback(os.close, lock := os.open(folder, os.O_RDONLY))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if any(path != unfinished for path in folder.iterdir()):
                raise StartError(f"{folder} is not empty: name a new folder, or empty this one")
            shutil.rmtree(unfinished, ignore_errors=True)  # left by a run that was killed
            unfinished.mkdir()
            cleanup.callback(shutil.rmtree, unfinished)
            yield CheckpointWriter(unfinished)
            for path in sorted(unfinished.iterdir(), key=lambda path: path.name == "config.json"):
                path.rename(folder / path.name)
    except BlockingIOError as error:
        raise StartError(f"another run is writing to {folder}: name another folder") from error
    except (OSError, SafetensorError) as error:
        raise StartError(
            f"{first_line(error)}: check the paths, and that {folder} has room"
        ) from error

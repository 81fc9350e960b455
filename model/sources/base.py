"""What every source offers: a config, a folder with the tokenizer, and tensors by our names."""

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from corelm.configs.errors import StartError, first_line
from corelm.model.sources.experts import expert_shapes, stacked_expert
from corelm.model.sources.files import ModelFiles, file_stamps, read_json
from corelm.ops.formats.kv_cache import KVCache
from corelm.ops.formats.weight import Weight

Shapes = dict[str, tuple[int, ...]]  # of the matrices that are stacked into one, by name
Matrix = Tensor | Weight  # unquantized, or in the format that it was stored in
FLOAT_TYPES = ("BF16", "F16", "F32")
# Old checkpoints store this table, which follows from config.json.
DERIVED_SUFFIX = "rotary_emb.inv_freq"


class Source:
    """Names are those of transformers' checkpoints. It knows which were never asked for.

    A subclass needs `claims`, `weight_files`, `weight_paths`, `list_tensors` and `read_tensor`.
    """

    weight_files: ClassVar[list[str]]  # patterns, of what to download
    quantization = ""  # the name of the format, if its weights are quantized already
    kind = ""  # what --quantization may call it even if they are not
    bits: int | None = None  # for each of those weights
    expert_bits: float = 0  # if only its experts are quantized
    is_encoder = False
    suits_transformers = False  # whether `corelm check` can have it load the folder by itself
    types: dict[str, str] = {}  # of its tensors, once open
    pooling = ""  # for embeddings, if the source itself says how
    folder: Path  # that holds the tokenizer, once open; or the one file that holds everything

    def __init__(self, files: ModelFiles) -> None:
        """Reads only the config, so that what cannot work is refused before a download."""
        self.files, self.config = files, files.config

    @staticmethod
    def claims(files: ModelFiles) -> bool:
        raise NotImplementedError

    def weight_paths(self) -> list[Path]:
        """Every file in `folder` that the tensors depend on."""
        raise NotImplementedError

    def list_tensors(self, path: Path) -> dict[str, str]:
        """Each one's type, as safetensors spells it."""
        raise NotImplementedError

    def read_tensor(self, path: Path, name: str) -> Tensor:
        """It may map the file."""
        raise NotImplementedError

    def close(self) -> None:
        """Lets go of what has been read. Reading opens the files again."""

    def open(self, skipped: tuple[str, ...]) -> None:
        """Downloads the weights. Tensors whose names start with any of `skipped` are absent."""
        self.folder = self.tokenizer_folder = self.files.download(self.weight_files)
        self.stamps = file_stamps(paths := self.weight_paths())  # before any of them is read
        self.paths: dict[str, Path] = {}
        self.types = {}
        for path in paths:
            try:
                types = self.list_tensors(path)
            except Exception as error:  # each format's library has its own
                raise StartError(
                    f"{path} is missing, cut off or damaged ({first_line(error)}): fetch it again"
                ) from error
            types = {name: kind for name, kind in types.items() if not name.startswith(skipped)}
            self.types |= types
            self.paths |= dict.fromkeys(types, path)
        self._unread = {name for name in self.types if not name.endswith(DERIVED_SUFFIX)}

    def generation_config(self) -> dict[str, Any]:
        return read_json(path) if (path := self.folder / "generation_config.json").exists() else {}

    def exact_dtype(self) -> torch.dtype:
        """The smallest dtype that holds the model's matrices without rounding."""
        matrices = {kind for name, kind in self.types.items() if name.endswith("_proj.weight")}
        return torch.bfloat16 if matrices <= {"BF16"} else torch.float32

    def weight_bytes(self, dtype: torch.dtype) -> int | None:
        """What the loaded weights will take, if it knows better than `bits`, also before `open`."""
        return None

    def format_of(self, name: str) -> Hashable:
        """None if the matrix is absent. The check at start tries a layer of each format."""
        return "plain" if name in self.types else None

    def tensor(self, name: str, *shape: int, types: tuple[str, ...] = FLOAT_TYPES) -> Tensor:
        if name not in self.types:
            raise StartError(f"the checkpoint lacks the tensor {name}")
        if self.types[name] not in types:
            raise StartError(f"the tensor {name} is {self.types[name]}: use {' or '.join(types)}")
        tensor = self.read_tensor(self.paths[name], name)
        if tensor.shape != shape:
            raise StartError(
                f"the tensor {name} has shape {list(tensor.shape)}, "
                f"but config.json calls for {list(shape)}"
            )
        self._unread.discard(name)
        return tensor

    def stack(self, shapes: Mapping[str, tuple[int, ...]]) -> Tensor:
        parts = [self.tensor(name, *shape) for name, shape in shapes.items()]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def matrix(self, shapes: Shapes, kernels: Any) -> Matrix:
        return self.stack(shapes)

    def tables(self, shapes: Shapes, is_tied: bool, rows: int | None) -> list[Matrix]:
        """The first `rows` of the embedding's table and of the head's, or one if they are equal."""
        present = {name: shape for name, shape in shapes.items() if name in self.types}
        wanted = present if is_tied and present else shapes
        tables = []
        for name, shape in wanted.items():
            tables.append(self.tensor(name, *shape)[:rows])
            self.close()
        # As in transformers, a stored head that differs from the table overrules the config.
        return [*tables[-1:]] if len(tables) == 1 or torch.equal(*tables) else [*tables]

    def expert(self, name: str, index: int, shape: tuple[int, ...], kernels: Any) -> list[Matrix]:
        """Its gate and up projections, and its down one. `shape` is [count, width, hidden]."""
        if f"{name}.gate_up_proj" in self.types:
            return [*stacked_expert(self, name, index, *shape)]
        return [self.matrix(own, kernels) for own in expert_shapes(name, index, *shape[1:])]

    def calibrate(self, parent: str, cache: KVCache) -> None:
        """Gives the cache of the attention at `parent` its balance, if the files hold one."""

    def refuse_leftovers(self) -> None:
        if self._unread:
            raise StartError(
                f"the checkpoint has the tensor {min(self._unread)}, "
                "for which config.json has no place: do the two belong together?"
            )

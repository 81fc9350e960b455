"""An encoder's checkpoint, with the weights of the sentence-transformers modules that follow it."""

import re
from pathlib import Path

from corelm.model.encoders.base import Encoder
from corelm.model.sources.files import ModelFiles
from corelm.model.sources.safetensors import SINGLE, SafetensorsSource

MODULE_WEIGHTS = f"[0-9]_*/{SINGLE}"
BODY = re.compile(r"^(bert|roberta|mpnet|model)\.")  # its name in a checkpoint that has a head


class EncoderSource(SafetensorsSource):
    """A module's tensors are named after its folder, as in 2_Dense.linear.weight."""

    weight_files = [*SafetensorsSource.weight_files, MODULE_WEIGHTS, "vocab.txt"]
    is_encoder = True

    @staticmethod
    def claims(files: ModelFiles) -> bool:
        raw = files.config | {**files.overrides}
        family = Encoder.registry.get(str(raw.get("model_type")))
        return bool(family and family.claims(raw))

    def weight_paths(self) -> list[Path]:
        return [*super().weight_paths(), *sorted(self.folder.glob(MODULE_WEIGHTS))]

    def our_name(self, path: Path, stored: str) -> str:
        if path.parent != self.folder:
            return f"{path.parent.name}.{stored}"
        name = BODY.sub("", super().our_name(path, stored))
        return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")

"""Where a model comes from: a class for each kind of files. To add one, add its row."""

from pkgutil import resolve_name

from corelm.configs.engine import EngineConfig
from corelm.model.sources.base import Source
from corelm.model.sources.files import ModelFiles

# The first that claims a model reads it.
SOURCES = (
    "adapter:AdapterSource",
    "stored:StoredSource",
    "awq:AWQSource",
    "gptq:GPTQSource",
    "compressed_tensors:CompressedTensorsSource",
    "fp8:FP8Source",
    "safetensors:SafetensorsSource",
)


def find_source(settings: EngineConfig) -> Source:
    location = settings.model, settings.revision, settings.download_dir
    return source_of(ModelFiles(*location, overrides=settings.hf_overrides))


def source_of(files: ModelFiles, but: type[Source] | None = None) -> Source:
    kinds: list[type[Source]] = [resolve_name(f"{__name__}.{name}") for name in SOURCES]
    return next(kind for kind in kinds if kind is not but and kind.claims(files))(files)

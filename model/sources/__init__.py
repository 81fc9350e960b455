"""Where a model comes from: a class for each kind of files. To add one, add its row."""

from pathlib import Path
from pkgutil import resolve_name

from corelm.configs.engine import EngineConfig
from corelm.model.sources.base import Source
from corelm.model.sources.files import ModelFiles, Remember, compute_now

# The first that claims a model reads it.
SOURCES = (
    "gguf.source:GGUFSource",  # first, since the others ask the hub for a config.json
    "adapter:AdapterSource",
    "encoder:EncoderSource",
    "stored:StoredSource",
    "awq:AWQSource",
    "gptq:GPTQSource",
    "compressed_tensors:CompressedTensorsSource",
    "fp8:FP8Source",
    "mxfp4:MXFP4Source",
    "safetensors:SafetensorsSource",
)


def find_source(settings: EngineConfig, remember: Remember = compute_now) -> Source:
    location = settings.model, settings.revision, settings.download_dir
    return source_of(ModelFiles(*location, settings.hf_overrides, remember))


def source_of(files: ModelFiles, but: type[Source] | None = None) -> Source:
    kinds = (resolve_name(f"{__name__}.{name}") for name in SOURCES)
    return next(kind for kind in kinds if kind is not but and kind.claims(files))(files)


def tokenizer_folder(source: Source, settings: EngineConfig) -> Path:
    if settings.tokenizer in (None, settings.model):
        return source.tokenizer_folder
    return ModelFiles(str(settings.tokenizer), None, settings.download_dir).download()

"""Tells one model from another without reading all of it, wherever its files have been copied."""

import hashlib
import json

from corelm.configs.chat import ChatConfig
from corelm.configs.engine import EngineConfig
from corelm.configs.machine import MIB
from corelm.configs.pooling_models import pooling_models
from corelm.model.sources import find_source, tokenizer_folder
from corelm.model.sources.files import small_files, spread_pieces

SAMPLES, SAMPLE_BYTES = 1024, 256  # from each file of weights; training changes nearly every byte
MOST_TEXT_BYTES = 64 * MIB  # of any other file; so much holds the header of a GGUF file


def model_fingerprint(settings: EngineConfig, chat: ChatConfig | None = None) -> str:
    """Of its weights, its config, its tokenizer and its template."""
    source, chat = find_source(settings), chat or ChatConfig()
    source.open(())
    digest = hashlib.blake2b(digest_size=8)
    model = settings.quantization, settings.hf_overrides, source.config
    template = chat.chat_template, chat.default_chat_template_kwargs
    digest.update(json.dumps([*model, *template], sort_keys=True).encode())
    for folder in dict.fromkeys([source.folder, tokenizer_folder(source, settings)]):
        for path in [folder] if folder.is_file() else small_files(folder):
            with path.open("rb") as text:
                digest.update(text.read(MOST_TEXT_BYTES))
    for path in source.weight_paths():
        digest.update(spread_pieces(path, SAMPLES, SAMPLE_BYTES))
    for own in pooling_models(settings):
        digest.update(model_fingerprint(own).encode())
    return digest.hexdigest()

"""A vocabulary that has been through a GGUF file gives the ids of the original."""

import json

import gguf
import pytest
from transformers import AutoTokenizer

from corelm.configs.chat import ChatConfig
from corelm.model.sources.gguf.vocabulary import end_token_ids
from corelm.server.chat.template import ChatTemplate
from corelm.server.cli.check_text import SAMPLES
from corelm.server.text.tokenizer import Tokenizer
from tests.ggufs import vocabulary_keys
from tests.published.chat_formats import FORMATS
from tests.published.layouts import LAYOUTS, write_text_files

# llama.cpp's names for the architecture and the pre-tokenizer.
NAMES = {
    "qwen3": ("qwen3", "qwen2"),
    "qwen3_5": ("qwen35", "qwen35"),
    "llama3": ("llama", "llama-bpe"),
    "granite": ("granite", "refact"),
    "gemma3_text": ("gemma3", None),
    "mistral": ("llama", None),
    "gemma4": ("gemma4", None),
    "lfm2": ("lfm2", "lfm2"),
}


@pytest.mark.parametrize("family", NAMES)
def test_ids_and_stop_tokens_are_the_originals(tmp_path, family):
    layout, (architecture, pre) = LAYOUTS.get(family) or FORMATS[family].layout, NAMES[family]
    raw = write_text_files(tmp_path, layout)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    size = raw.get("text_config", raw)["vocab_size"]
    keys = vocabulary_keys(theirs, size if layout.tokens_beyond else size + 5, pre)
    if architecture == "gemma4":  # its files have merges
        merges = json.loads(theirs.backend_tokenizer.to_str())["model"]["merges"]
        keys |= {
            "tokenizer.ggml.model": "gemma4",
            "tokenizer.ggml.merges": [*map(" ".join, merges)],
        }
    writer = gguf.GGUFWriter(path := tmp_path / "vocabulary.gguf", architecture)
    for key, value in keys.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    ours = Tokenizer(path)
    assert ours.backend.get_vocab_size() == size and ours.chat_template == layout.template
    for text in (*SAMPLES, f"a {layout.special} b{layout.marks}c"):
        assert ours.encode(text) == (ids := theirs.encode(text))
        assert ours.backend.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    assert ours.decode(ours.encode("  a", add_special_tokens=False)) == "  a"
    stops = {layout.turn_end, *layout.stops.split()}
    ends = [
        *end_token_ids(keys),
        *ChatTemplate(ours, ChatConfig()).end_token_ids * (family == "gemma4"),
    ]
    assert stops <= {*map(ours.backend.id_to_token, ends)}

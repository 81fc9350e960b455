"""A file that cannot be served exactly gets one line, before its weights are read."""

import random
import struct
import time
import tracemalloc

import pytest
import torch
from gguf import GGUFReader

from corelm.configs.engine import EngineConfig
from corelm.configs.errors import StartError
from corelm.configs.machine import MIB
from corelm.model.load.loader import load_model
from corelm.model.load.plan import plan_model
from corelm.ops.formats.blocks import Type
from corelm.server.engine.validation import RequestValidator
from tests.checkpoints import eager, write_tiny
from tests.ggufs import write_gguf


def plan(path):
    return plan_model(EngineConfig(model=str(path), enforce_eager=True))


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = write_tiny(tmp_path_factory.mktemp("sound"), hidden_size=64, intermediate_size=96)
    return write_gguf(folder, folder / "m.gguf", Type.Q8_0)


@pytest.mark.parametrize(
    ("metadata", "named"),
    [
        ({"general.architecture": "bert"}, "architecture 'bert'.*qwen3"),
        ({"general.type": "adapter"}, "no model.*adapter"),
        ({"qwen3.pooling_type": 4}, "reranker"),
        ({"qwen3.pooling_type": 2}, "pooling_type 2"),
        ({"qwen3.attention.causal": False}, "attention.causal False"),
        ({"qwen3.final_logit_softcapping": 30.0}, "softcapping"),
        ({"qwen3.unheard_of": 1}, "unheard_of"),
        ({"prism.hadamard.version": 1}, "hadamard"),
        ({"qwen3.rope.scaling.type": "dynamic"}, "rope.scaling.type"),
        ({"qwen3.attention.head_count_kv": [1, 2]}, "head_count_kv"),
        ({"qwen3.attention.head_count": 0}, "head_count is 0"),
        ({"qwen3.block_count": 1 << 30}, "block_count"),
        ({"qwen3.block_count": 1}, "blk.1"),
        ({"qwen3.embedding_length": 1 << 29}, "sizes"),
        ({"qwen3.feed_forward_length": 1 << 29}, "sizes"),
        ({"qwen3.attention.head_count_kv": 1}, "k_proj.*shape"),
        ({"qwen3.context_length": None}, "context_length is missing"),
        ({"qwen3.context_length": 1 << 29}, "context_length is 5"),
        ({"tokenizer.ggml.normalizer.lowercase": True}, "lowercase.*--tokenizer"),
        ({"split.count": 2}, "all parts"),
    ],
)
def test_metadata_is_never_ignored(tiny, tmp_path, metadata, named):
    with pytest.raises(StartError, match=named):
        eager(write_gguf(tiny, tmp_path / "m.gguf", metadata=metadata))


@pytest.mark.parametrize(
    ("name", "tensor", "named"),
    [
        ("blk.0.attn_sinks.weight", torch.ones(4), "attn_sinks"),
        ("blk.0.attn_q.bias", torch.ones(64), "q_proj.bias"),
        ("rope_freqs.weight", torch.ones(3), "factors for RoPE"),
        ("output.weight", (Type.Q8_K, torch.zeros(300, 292, dtype=torch.uint8)), "Q8_K.*decode"),
    ],
)
def test_nor_is_a_tensor(tiny, tmp_path, name, tensor, named):
    path = write_gguf(tiny, tmp_path / "m.gguf", edit=lambda own: own.update({name: tensor}))
    with pytest.raises(StartError, match=named):
        load_model(plan(path))


@pytest.mark.parametrize(
    ("family", "key", "value", "named"),
    [
        ("gemma4_text", "gemma4.attention.head_count_kv", [2, 2], "head_count_kv"),
        ("gemma4_text", "gemma4.attention.sliding_window_pattern", [True] * 6, "window_pattern"),
        ("gemma4_text", "gemma4.rope.dimension_count_swa", 8, "dimension_count_swa 8"),
        ("gemma4_text", "gemma4.embedding_length_per_layer_input", 1 << 29, "sizes"),
        ("lfm2", "lfm2.attention.head_count_kv", [0, 2, 1], "head_count_kv"),
        ("lfm2", "lfm2.shortconv.l_cache", 1 << 29, "sizes"),
        ("lfm2_moe", "lfm2moe.expert_gating_func", 1, "expert_gating_func 1"),
        ("granitemoe", "granitemoe.rope.scaling.finetuned", False, "finetuned False"),
    ],
)
def test_nor_is_a_family_s_own_key(tmp_path, family, key, value, named):
    folder = write_tiny(tmp_path, family)
    with pytest.raises(StartError, match=named):
        plan(write_gguf(folder, tmp_path / "m.gguf", metadata={key: value}))


def test_granite_with_mamba_layers_is_told_the_nearest_model(tmp_path):
    path = write_gguf(
        write_tiny(tmp_path, "granitemoehybrid"),
        tmp_path / "m.gguf",
        metadata={"granitehybrid.attention.head_count_kv": [0, 2]},
        edit=lambda own: own.update({"blk.0.ssm_a": torch.ones(4)}),
        name="granitehybrid",
    )
    with pytest.raises(StartError, match=r"Mamba layers.*granite-4\.0-micro"):
        plan(path)


def test_each_kind_of_damage_is_named(sound, tmp_path):
    content, path = sound.read_bytes(), tmp_path / "m.gguf"
    entry = content.index(b"output_norm.weight") + len("output_norm.weight")

    def changed(at, layout, value):
        return content[:at] + (own := struct.pack(layout, value)) + content[at + len(own) :]

    for damaged, named in (
        (b"", "does not start with GGUF"),
        (content[:500], "cut off.*header"),
        (content[:-100], "cut off.*ends later"),
        (changed(4, ">I", 3), "little-endian"),
        (changed(8, "<Q", 1 << 60), "damaged"),
        (changed(24, "<Q", 1 << 60), "damaged"),
        (changed(entry + 4, "<Q", 1 << 50), "ends later"),
        (changed(entry + 12, "<I", 999), "type 999"),
        (changed(entry + 16, "<Q", 32), "impossible"),
    ):
        path.write_bytes(damaged)
        with pytest.raises(StartError, match=named):
            plan(path)
    with pytest.raises(StartError, match=r"cannot read.*No such file"):
        plan(tmp_path / "absent.gguf")


def test_a_damaged_header_never_crashes_hangs_or_takes_memory(sound, tmp_path):
    content, path, rng = sound.read_bytes(), tmp_path / "m.gguf", random.Random(0)
    reader, refused = GGUFReader(sound), 0
    tokens, types = (reader.fields[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type"))
    places = [*range(tokens.offset + 99), *range(types.offset + 1200, reader.data_offset)]
    RequestValidator(plan(sound), settings := EngineConfig(model=str(path)), 1)  # the imports
    tracemalloc.start()
    for _ in range(150):
        damaged, at = bytearray(content), rng.choice(places)
        noise = rng.choice([rng.randbytes(1), rng.randbytes(4), b"\xff" * 8, bytes(4), b"\x01"])
        damaged[at : at + len(noise)] = noise
        path.write_bytes(damaged)
        started = time.process_time()
        try:
            RequestValidator(plan(path), settings, 1)
        except StartError as error:
            refused += 1
            assert "\n" not in str(error) and len(str(error)) < 500, (at, noise)
        assert time.process_time() - started < 5, (at, noise)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert refused > 75 and peak < 32 * MIB

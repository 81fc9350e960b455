"""Version 1 of the quantized checkpoint. Every release must open its folders with the same weights.

`version1/` has 4-bit and 5-bit matrices, and `version1_int5/` has 8-bit ones and a tied head.
Never write them again: add others for a new version.
"""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from corelm import SamplingParams, StartError
from tests.checkpoints import eager, edit_json, random_tokens
from tests.oracle import our_logprobs, transformers_logprobs

VERSION_1 = Path(__file__).with_name("version1")
RELEASED = {"version1": 0x5FCA1CA2, "version1_int5": 0x271937A3}  # the CRC-32 of the weights


def by_the_specification(tensors, name):
    """docs/format.md, line by line."""
    own = {key.rpartition(".")[2]: t for key, t in tensors.items() if key.startswith(f"{name}.")}
    own = {
        key: (t.double() if t.is_floating_point() else t.long()).numpy() for key, t in own.items()
    }
    i = np.arange(-(-len(own["balance"]) // 64) * 64)

    def nibbles(plane):
        return plane[:, 4 * (i // 8) + i % 4] >> 4 * (i // 4 % 2) & 15

    if "bytes" in own:
        levels = own["bytes"] - 128
    else:
        codes = nibbles(own["nibbles"])
        if "fifth_bits" in own:
            codes += 16 * (own["fifth_bits"][:, 4 * (i // 32) + i % 4] >> i // 4 % 8 & 1)
        levels = own["levels"][codes] + ((nibbles(own["fine"]) - 7.5) / 4 if "fine" in own else 0)
    rotated = own["scales"][:, i // 256] * levels
    hadamard = np.array([[(-1) ** (a & b).bit_count() for b in range(64)] for a in range(64)])
    weight = (rotated.reshape(len(levels), -1, 64) @ hadamard).reshape(len(levels), -1)
    weight = weight[:, : len(own["balance"])] * own["balance"] + own.get("centre", 0)
    return torch.from_numpy(weight).float()


@pytest.fixture(scope="module", params=RELEASED)
def folder(request):
    return VERSION_1.with_name(request.param)


@pytest.fixture(scope="module")
def weights(folder):
    tensors = load_file(folder / "model.safetensors")
    stems = [name.removesuffix(".scales") for name in tensors if name.endswith(".scales")]
    kept = {name: t for name, t in tensors.items() if name.endswith((".weight", ".bias"))}
    return kept | {f"{stem}.weight": by_the_specification(tensors, stem) for stem in stems}


def test_the_folder_is_the_one_that_was_released(folder):
    assert zlib.crc32((folder / "model.safetensors").read_bytes()) == RELEASED[folder.name]


def test_the_weights_are_those_of_the_specification(folder, weights):
    model = eager(folder, compilation_config={"custom_ops": ["-linear"]})._engine.runner.model
    [layer] = model.layers
    attention, mlp = "model.layers.0.self_attn", "model.layers.0.mlp"
    for op, names in (
        (model.embed_tokens, ["model.embed_tokens"]),
        (model.lm_head, ["lm_head" if "lm_head.weight" in weights else "model.embed_tokens"]),
        (layer.self_attn.qkv_proj, [f"{attention}.{part}_proj" for part in "qkv"]),
        (layer.self_attn.o_proj, [f"{attention}.o_proj"]),
        (layer.mlp.gate_up_proj, [f"{mlp}.gate_proj", f"{mlp}.up_proj"]),
        (layer.mlp.down_proj, [f"{mlp}.down_proj"]),
    ):
        expected = torch.cat([weights[f"{name}.weight"] for name in names])
        torch.testing.assert_close(op.weight.rows(torch.arange(len(expected)).int()), expected)


def test_it_runs_as_transformers_does_on_those_weights(folder, weights, tmp_path, isa):
    restored = shutil.copytree(folder, tmp_path / "restored")
    save_file(weights, restored / "model.safetensors", {"format": "pt"})
    edit_json(restored / "config.json", ["quantization_config"])
    windows = [random_tokens(100)]
    reference = transformers_logprobs(restored, windows, torch.float32)
    of_bfloat16 = (
        (transformers_logprobs(restored, windows, torch.bfloat16) - reference).abs().mean()
    )
    errors = (
        our_logprobs(eager(folder, isa=isa, kv_cache_dtype="int8"), windows) - reference
    ).abs()
    # Only inputs and the cache are rounded, to int8, which is four times as coarse as bfloat16.
    assert errors.mean() < 4 * of_bfloat16


def test_compiled_mode_reads_it_too(folder):
    params = SamplingParams(temperature=0, max_tokens=4)
    assert eager(folder, enforce_eager=False).generate("Hi", params) == eager(folder).generate(
        "Hi", params
    )


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "copy")


@pytest.mark.parametrize(
    ("stated", "named"),
    [
        ({"version": 2}, "version 2.*upgrade corelm"),
        ({"version": "1"}, "version '1'"),
        ({"bits": 3}, "bits 3"),
        ({"crc32": 1}, "do not belong"),
        ({"crc32": None}, "lacks its crc32"),
    ],
)
def test_another_version_is_refused_by_name(copy, stated, named):
    own = json.loads((copy / "config.json").read_text())["quantization_config"]
    edit_json(copy / "config.json", quantization_config=own | stated)
    with pytest.raises(StartError, match=named):
        eager(copy)


def test_any_flipped_bit_or_cut_is_refused_by_name(copy):
    path = copy / "model.safetensors"
    whole = path.read_bytes()
    header_end = 8 + int.from_bytes(whole[:8], "little")
    damaged = [whole[:-1], whole[:100]]
    for at in range(header_end, len(whole), (len(whole) - header_end) // 12):
        damaged.append(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
    for content in damaged:
        path.unlink()
        path.write_bytes(content)
        with pytest.raises(StartError, match=r"model.safetensors is .*damaged"):
            eager(copy)


def test_a_file_saved_again_without_its_checksums_is_refused(copy):
    save_file(load_file(VERSION_1 / "model.safetensors"), copy / "model.safetensors")
    with pytest.raises(StartError, match=r"model.safetensors is .*damaged"):
        eager(copy)

"""AWQ, GPTQ, compressed-tensors and FP8 folders, packed here a code at a time."""

import json
import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from corelm import SamplingParams, StartError
from corelm.configs.engine import EngineConfig
from corelm.model.load.plan import plan_model
from corelm.model.sources import find_source
from tests.checkpoints import eager, edit_json, edit_weights, random_tokens, write_tiny
from tests.oracle import our_logprobs, transformers_logprobs

SIZES = {"hidden_size": 64, "intermediate_size": 128, "spread": 0.05, "dtype": torch.float16}
Q_PROJ = "model.layers.0.self_attn.q_proj"
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}


def words(codes, bits, order=None):
    """Along the rows, lowest bits first."""
    count = 32 // bits
    codes = torch.nn.functional.pad(codes, (0, -codes.shape[1] % count))
    return sum(codes[:, at::count] << bits * i for i, at in enumerate(order or range(count))).int()


def integers(shape, bits, group, order_seed=None):
    """Random codes, scales, zeros and groups, and the weight that they stand for."""
    groups = torch.arange(shape[1]) // group
    if order_seed is not None:
        generator = torch.Generator().manual_seed(order_seed)
        groups = groups[torch.randperm(shape[1], generator=generator)]
    grid = shape[0], int(groups.max()) + 1
    codes, zeros = torch.randint(2**bits, shape), torch.randint(2**bits, grid)
    scales = ((torch.rand(grid) + 1) / 10 / 2**bits).half()
    return (
        codes,
        scales,
        zeros,
        groups.int(),
        (codes - zeros[:, groups]) * scales.float()[:, groups],
    )


def awq(_, shape, group=32):
    codes, scales, zeros, _, weight = integers(shape, 4, group)
    qweight, qzeros = (words(each.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for each in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, weight


def gptq(bits=4, group=32, version=1, order=lambda _: 0):
    def pack(name, shape):
        codes, scales, zeros, groups, weight = integers(shape, bits, group, order(name))
        lowered = words(zeros.T, bits) - words(torch.ones_like(zeros.T), bits) * (version == 1)
        own = {"qweight": words(codes, bits).T, "qzeros": lowered, "scales": scales.T}
        return own | {"g_idx": groups}, weight

    return pack


def packed(name, shape):
    bits, group, seed = (8, 999, None) if "o_proj" in name else (4, 32, 0)
    codes, scales, zeros, groups, weight = integers(shape, bits, group, seed)
    own = {"weight_packed": words(codes, bits), "weight_zero_point": words(zeros.T, bits).T}
    own |= {"weight_scale": scales, "weight_shape": torch.tensor(shape)}
    return own | {"weight_g_idx": groups if bits == 4 else groups - 1}, weight


def w8a8(_, shape):
    codes, scales = torch.randint(-128, 128, shape), (torch.rand(shape[0], 1) / 999).bfloat16()
    own = {"weight": codes.to(torch.int8), "weight_scale": scales, "input_scale": torch.ones(1)}
    return own, codes * scales.float()


def fp8(rows, group, key="weight_scale"):
    def pack(_, shape):
        codes = (torch.randn(shape) * 50).to(torch.float8_e4m3fn)
        scales = (torch.rand(-(-shape[0] // rows), -(-shape[1] // group)) + 1) / 1500
        each = scales[torch.arange(shape[0]) // rows][:, torch.arange(shape[1]) // group]
        return {
            "weight": codes,
            key: scales.squeeze() if rows > 99 else scales,
        }, codes.float() * each

    return pack


def compressed(packing, *weights, **more):
    groups = {str(i): {"targets": ["Linear"], "weights": own} for i, own in enumerate(weights)}
    return {"quant_method": "compressed-tensors", "format": packing, "config_groups": groups} | more


def order_by_name(name):
    return sum(name.encode())


def order_by_expert(name):
    return None if ".experts.0." in name else sum(name.rpartition(".")[0].encode())


W4 = {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False}
W8 = {"num_bits": 8, "strategy": "channel"}
PACKED = compressed("pack-quantized", W4, W8 | {"symmetric": False})
FLOATS = compressed("float-quantized", W8 | {"type": "float"})
BLOCKS = {"quant_method": "fp8", "weight_block_size": [24, 48]}
V2 = GPTQ | {"bits": 8, "group_size": -1, "checkpoint_format": "gptq_v2"}
TWO_GEMMA_LAYERS = {"num_hidden_layers": 2, "num_kv_shared_layers": 0}  # as the others have
TWO_GEMMA_LAYERS["layer_types"] = ["sliding_attention", "full_attention"]
# The family, the config, how a matrix is packed, and what the log names as rounded.
CASES = {
    "awq": ("qwen2", AWQ, awq, ""),
    "awq, small groups": ("phi3", AWQ | {"group_size": 16}, lambda *a: awq(*a, 16), "groups of 16"),
    "gptq": ("llama", GPTQ, gptq(), ""),
    "gptq, version 2": ("llama", V2, gptq(8, 999, version=2), ""),
    "gptq, several orders": ("llama", GPTQ, gptq(order=order_by_name), "different orders"),
    "gptq, experts": ("qwen3_moe", GPTQ, gptq(order=order_by_expert), ""),
    "gptq, odd experts": ("qwen3_moe", GPTQ, gptq(order=order_by_name), "experts whose"),
    "packed": ("qwen3", PACKED, packed, ""),
    "packed, Qwen3.5": ("qwen3_5_text", PACKED, packed, "unquantized projection"),
    "w8a8": ("llama", compressed("int-quantized", W8), w8a8, ""),
    "fp8 by row": ("llama", FLOATS, fp8(1, 999), "FP8"),
    "fp8 by matrix": ("llama", {"quant_method": "fp8"}, fp8(999, 999), "FP8"),
    "fp8, Ministral 3": (
        "ministral3",
        {"quant_method": "fp8"},
        fp8(999, 999, "weight_scale_inv"),
        "FP8",
    ),
    "awq, Gemma 4": ("gemma4_text", AWQ, awq, ""),
    "packed, LFM2-MoE": ("lfm2_moe", PACKED, packed, ""),
    "fp8 by block": ("qwen3_moe", BLOCKS, fp8(24, 48, "weight_scale_inv"), "FP8"),
}


def write(folder, case, head=False):
    """A quantized folder, and a plain one with the weights that it stands for."""
    family, stated, pack, _ = CASES[case]
    experts = {"moe_intermediate_size": 64} if "moe" in family else {}
    depth = TWO_GEMMA_LAYERS if "gemma4" in family else {}
    plain = write_tiny(folder / "plain", family, **SIZES, **experts, **depth)
    quantized, stored = shutil.copytree(plain, folder / "quantized"), {}
    weights = {name: t.clone() for name, t in load_file(plain / "model.safetensors").items()}
    for name, weight in weights.items():
        module = name.removesuffix(".weight")
        is_ignored = "layers.1.mlp.down_proj" in name
        if (module.endswith(("_proj", "_qkv", "_z")) and not is_ignored) or (
            head and "lm_" in name
        ):
            own, weights[name] = pack(module, weight.shape)
            stored |= {f"{module}.{key}": tensor.contiguous() for key, tensor in own.items()}
        else:
            stored[name] = weight
    save_file(weights, plain / "model.safetensors", {"format": "pt"})
    save_file(stored, quantized / "model.safetensors")
    edit_json(quantized / "config.json", quantization_config=stated)
    return quantized, plain


def assert_serves(folder, plain, **settings):
    """Inputs are rounded to int8, which is all that may differ."""
    windows = [random_tokens(40)]
    ours = our_logprobs(eager(folder, max_model_len=64, **settings), windows)
    assert (ours - transformers_logprobs(plain, windows, torch.float32)).abs().mean() < 0.01


def refusal(folder, **settings):
    with pytest.raises(StartError) as caught:
        eager(folder, max_model_len=64, **settings)
    return str(caught.value)


@pytest.mark.parametrize("case", CASES)
def test_a_folder_is_served_with_its_own_weights(case, tmp_path, caplog, monkeypatch):
    (folder, plain), settings = write(tmp_path, case), {}
    if "Qwen3.5" in case:  # a random one magnifies the rounding of inputs, so it runs without
        monkeypatch.setattr("corelm.ops.formats.blocks.to_steps", lambda x, _: (x, 1))
        settings = {"compilation_config": {"custom_ops": ["all", "-linear"]}}
    with caplog.at_level(logging.INFO, "corelm"):
        assert_serves(folder, plain, **settings)
    rounded = CASES[case][3]
    assert rounded in caplog.text and ("rounded to int8" in caplog.text) == bool(rounded)
    assert "WRONG KERNEL" not in caplog.text
    (source := find_source(EngineConfig(model=str(folder)))).open(())
    for name, weight in load_file(plain / "model.safetensors").items():
        if name.endswith("_proj.weight") and weight.dtype == torch.float32:
            held = source.matrix({name: weight.shape}, None).rows(torch.arange(len(weight)))
            assert (held - weight).norm() <= (0.01 * weight.norm() if rounded else 0), name


def test_a_quantized_head(tmp_path):
    assert_serves(*write(tmp_path, "gptq", head=True))


def test_an_old_autogptq_folder(tmp_path):
    folder, plain = write(tmp_path, "gptq")
    edit_json(folder / "config.json", drop=["quantization_config"])
    (folder / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}))
    edit_weights(folder, lambda weights: weights.update({f"{Q_PROJ}.bias": torch.ones(64)}))
    assert "q_proj.bias" in refusal(folder)
    edit_weights(folder, lambda weights: weights[f"{Q_PROJ}.bias"].zero_())
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    assert_serves(folder, plain, quantization="gptq_marlin", dtype="half")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return write(tmp_path_factory.mktemp("packed"), "packed")


@pytest.fixture
def folder(folders, tmp_path):
    return shutil.copytree(folders[0], tmp_path / "copy")


def test_auto_rounds_no_plain_matrix(folder):
    def dtype():
        return plan_model(EngineConfig(model=str(folder), max_model_len=64)).dtype

    def round_all(weights):
        weights |= {n: t.bfloat16().half() for n, t in weights.items() if n.endswith(".weight")}

    assert dtype() == torch.float32
    edit_weights(folder, round_all)
    assert dtype() == torch.bfloat16


def test_the_same_bits_alone_in_a_batch_and_with_itself_as_drafter(folders):
    prompts, params = (
        [random_tokens(9 + n, n) for n in range(5)],
        SamplingParams(temperature=0, logprobs=2),
    )
    llm = eager(folders[0], max_model_len=64, enable_prefix_caching=False)
    together = [result.outputs for result in llm.generate(prompts, params)]
    assert together == [llm.generate([prompt], params)[0].outputs for prompt in prompts]
    drafter = {"model": str(folders[0]), "num_speculative_tokens": 2}
    drafted = eager(folders[0], max_model_len=64, speculative_config=drafter)
    assert drafted.generate(prompts[:1], params)[0].outputs == together[0]


def test_the_flag_must_agree_with_the_folder(folders):
    assert "is in compressed-tensors already" in refusal(folders[0], quantization="awq")
    assert "is in compressed-tensors already" in refusal(folders[0], quantization="int8")
    assert "this one is not quantized" in refusal(folders[1], quantization="fp8")


@pytest.mark.parametrize(
    ("stated", "named"),
    [
        (AWQ | {"version": "gemv"}, "packing gemv"),
        (AWQ | {"version": "marlin"}, "packing marlin"),
        (AWQ | {"bits": 8}, "8 bits"),
        ({"quant_method": "awq"}, "not valid"),
        (GPTQ | {"bits": 3}, "3 bits"),
        (GPTQ | {"group_size": 0}, "groups of 0"),
        (GPTQ | {"dynamic": {"+:.*": {"bits": 2}}}, "2 bits"),
        (GPTQ | {"is_marlin_format": True}, "marlin"),
        (GPTQ | {"checkpoint_format": "bitblas"}, "bitblas"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (compressed("nvfp4-pack-quantized", {"type": "float", "num_bits": 4}), "nvfp4"),
        (compressed("dense", W4), "format dense"),
        (PACKED | {"transform_config": {"config_groups": {}}}, "rotations"),
        (PACKED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ({"quant_method": "fp8", "weight_scale_method": "row"}, "GPTQModel"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
    ],
)
def test_what_we_cannot_follow_is_named_from_the_config(folder, stated, named):
    (folder / "model.safetensors").unlink()
    edit_json(folder / "config.json", quantization_config=stated)
    assert named in refusal(folder)


@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("weight_zero_point", None),
        ("weight_scale", None),
        ("weight_scale", lambda scales: scales[:, :1].clone()),
        ("weight_g_idx", lambda groups: groups + 5),
    ],
)
def test_a_damaged_tensor_is_named(folder, key, change):
    def damage(weights):
        tensor = weights.pop(name := f"{Q_PROJ}.{key}")
        weights |= {name: change(tensor)} if change else {}

    edit_weights(folder, damage)
    assert f"q_proj.{key}" in refusal(folder)

"""A GGUF file gives the results of the checkpoint that it stands for."""

import json
import logging
import shutil
import subprocess
import sys
from itertools import chain
from pathlib import Path

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM

from corelm import SamplingParams
from corelm.configs.chat import ChatConfig
from corelm.configs.engine import EngineConfig
from corelm.configs.errors import StartError
from corelm.model.load.fingerprint import model_fingerprint
from corelm.model.load.loader import load_model, load_sample
from corelm.model.load.plan import plan_model
from corelm.model.sources.gguf.vocabulary import TOKENS, TYPES, end_token_ids
from corelm.ops.experts import Experts
from corelm.ops.formats.blocks import GGUF_TYPES, Type
from corelm.ops.formats.weight import KernelWeight, Weight
from corelm.ops.layer import KVSpec
from tests.blocks import random_blocks
from tests.checkpoints import (
    eager,
    edit_json,
    essence,
    passes_check,
    plant_outliers,
    quantize_to,
    random_tokens,
    write_tiny,
)
from tests.ggufs import write_gguf
from tests.oracle import our_logprobs, transformers_logprobs

GREEDY = SamplingParams(temperature=0, max_tokens=8)
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "beta_fast": 8.0}
LONGROPE = {"rope_type": "longrope", "attention_factor": 1.25, "partial_rotary_factor": 0.5}
LONGROPE |= {"short_factor": [1.0, 1.5, 2.0], "long_factor": [1.0, 4.0, 9.0]}
GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "logits_scaling": 2.0}
DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "spread": 0.1}
GEMMA4_EXPERTS |= {"moe_intermediate_size": 32, "hidden_size_per_layer_input": 0}
GEMMA4_EXPERTS |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}


def scaled(rope):
    return {"rope_parameters": rope | {"rope_theta": 1e4, "original_max_position_embeddings": 64}}


FAMILIES = {
    "gemma3_text": {"query_pre_attn_scalar": 20, "rope_parameters": GEMMA_ROPES},
    "gemma4_text": {"use_double_wide_mlp": True},
    "gemma4_text with experts": GEMMA4_EXPERTS,
    "gpt_oss": scaled(YARN | {"truncate": False}) | {"spread": 0.1},
    "granite": GRANITE,
    "granitemoe": GRANITE,
    "granitemoehybrid": GRANITE | {"position_embedding_type": "nope"},
    "granitemoehybrid as granite": GRANITE | DENSE,
    "granitemoehybrid as granitehybrid": GRANITE | DENSE,
    "lfm2": {},
    "lfm2_moe": {},
    "lfm3": {},
    "llama": scaled(LLAMA3) | {"attention_bias": True, "mlp_bias": True},
    "ministral3": scaled(
        YARN | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0}
    ),
    "mistral": {"sliding_window": 40},
    "olmo2": {},
    "olmo3": {"rope_scaling": YARN | {"original_max_position_embeddings": 64}},
    "phi3": scaled(LONGROPE) | {"original_max_position_embeddings": 64, "sliding_window": 70},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": scaled(YARN) | {"max_position_embeddings": 256},
    "qwen3_5_text": {},
    "qwen3_5_moe_text": {"linear_num_value_heads": 6},
    "qwen3_moe": {"norm_topk_prob": True, "mlp_only_layers": [0]},
    "smollm3": {},
}
IN_BLOCKS = {"hidden_size": 64, "intermediate_size": 96, "spread": 0.1}


def errors(llm, folder):
    windows = [random_tokens(100)]
    reference = transformers_logprobs(folder, windows, torch.float32)
    return (our_logprobs(llm, windows) - reference).abs()


def plan(path, **settings):
    return plan_model(EngineConfig(model=str(path), enforce_eager=True, **settings))


def matrices(path):
    natively = {"custom_ops": ["-linear", "-experts"]}
    for op in load_model(plan(path, compilation_config=natively)).walk():
        weights = chain(*op._natives) if isinstance(op, Experts) else [getattr(op, "weight", 0)]
        yield from (w.rows(torch.arange(w.outputs).int()) for w in weights if isinstance(w, Weight))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("original"), **IN_BLOCKS)


@pytest.fixture(scope="module")
def q8(original):
    return write_gguf(original, original.parent / "tiny-Q8_0.gguf", Type.Q8_0)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "spread": 0.05}
    return write_tiny(tmp_path_factory.mktemp("wide"), num_hidden_layers=1, **sizes)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_transformers(tmp_path, family):
    folder = write_tiny(tmp_path / "original", family.split()[0], **FAMILIES[family])
    joins, name = family in ("qwen3_5_moe_text", "gemma4_text"), family.partition(" as ")[2]
    path = write_gguf(folder, tmp_path / "m.gguf", joins=joins, name=name)
    assert errors(eager(path), folder).max() < 2e-4


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("llama", {}),
        (
            "qwen3_5_moe_text",
            {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
            | {"linear_num_value_heads": 6},
        ),
        ("gemma4_text", {"global_head_dim": 32, "hidden_size_per_layer_input": 32}),
        ("gpt_oss", {"head_dim": 16}),
        ("granitemoehybrid", {"shared_intermediate_size": 32}),
        ("lfm3", {"head_dim": 16}),
    ],
)
def test_blocks_are_put_in_order(tmp_path, family, sizes):
    folder = write_tiny(tmp_path / "original", family, **IN_BLOCKS | sizes)

    def kind(name):  # floats beside blocks, in one product and in one expert
        return Type.F16 if "attn_v" in name or "0.ffn_down_exps" in name else Type.Q8_0

    path = write_gguf(folder, tmp_path / "m.gguf", kind)
    for ours, theirs in zip(matrices(path), matrices(folder), strict=True):
        assert (ours - theirs).abs().max() <= theirs.abs().max() / 200  # Q8_0 has 254 steps
    assert passes_check(path)


def test_gemma4_skips_the_projections_that_its_last_layers_never_read(tmp_path):
    def edit(tensors):
        for part in ("k", "v", "k_norm"):
            tensors[f"blk.5.attn_{part}.weight"] = tensors[f"blk.3.attn_{part}.weight"]

    folder = write_tiny(tmp_path / "original", "gemma4_text")
    assert errors(eager(write_gguf(folder, tmp_path / "m.gguf", edit=edit)), folder).max() < 2e-4


def test_gemma4_s_table_of_floats_stays_in_the_file(tmp_path):
    path = write_gguf(write_tiny(tmp_path, "gemma4_text"), tmp_path / "m.gguf", Type.BF16)
    [table] = load_model(plan(path)).embed_tokens_per_layer.weight.operands
    maps = Path("/proc/self/maps").read_text().splitlines()
    spans = (line.split()[0].split("-") for line in maps if str(path) in line)
    assert any(int(start, 16) <= table.data_ptr() < int(end, 16) for start, end in spans)


def test_gpt_oss_keeps_its_experts_in_mxfp4(tmp_path):
    folder = write_tiny(tmp_path / "original", "gpt_oss", **IN_BLOCKS)
    path = write_gguf(
        folder, tmp_path / "m.gguf", lambda n: Type.MXFP4 if "exps" in n else Type.F32
    )
    for ours, theirs in zip(matrices(path), matrices(folder), strict=True):
        if not torch.equal(ours, theirs):
            rounded = gguf.dequantize(gguf.quantize(theirs.numpy(), Type.MXFP4), Type.MXFP4)
            assert torch.equal(ours, torch.from_numpy(rounded))
    assert passes_check(path, "--quantization", "gguf")


@pytest.mark.parametrize(
    ("tokens", "ends"),
    [
        ("<|start|> <|end|> <|return|> <|call|>", [2, 3]),
        ("<|user|> <|end|>", [1]),
        ("<|turn> <turn|> <|tool_response> <tool_response|>", [1, 2]),
    ],
)
def test_a_reply_ends_with_its_last_message(tokens, ends):
    types = [gguf.TokenType.CONTROL] * len(tokens.split())
    assert end_token_ids({TOKENS: tokens.split(), TYPES: types}) == ends


def test_float16_experts_beside_blocks_are_not_rounded(tmp_path):
    folder = write_tiny(tmp_path / "original", "qwen3_moe", moe_intermediate_size=32, **IN_BLOCKS)

    def kind(name):
        if name == "blk.1.ffn_down_exps.weight":
            return Type.BF16
        return Type.F16 if "_exps" in name else Type.Q8_0

    def edit(tensors):  # to a value that bfloat16 lacks
        tensors["blk.0.ffn_down_exps.weight"][0, 0, 0] = 1 + 2**-10
        tensors["blk.1.ffn_gate_exps.weight"][0, 0, 0] = 1 + 2**-10

    path = write_gguf(folder, tmp_path / "m.gguf", kind, edit=edit)
    assert sum(matrix[0, 0].item() == 1 + 2**-10 for matrix in matrices(path)) == 2
    assert passes_check(path)


def with_blocks(kinds):
    def edit(tensors):
        for name, kind in kinds.items():
            tensors[name] = made[name] = random_blocks(kind, *tensors[name].shape)

    made = {}
    return made, edit


def test_every_type_with_a_kernel_is_kept_exactly(wide, tmp_path):
    for kind in sorted(GGUF_TYPES):
        made, edit = with_blocks({"output.weight": kind, "blk.0.ffn_down.weight": kind})
        model = load_model(plan(write_gguf(wide, tmp_path / "m.gguf", Type.BF16, edit=edit)))
        weights = model.lm_head.weight, model.layers[0].mlp.down_proj.weight
        for blocks, weight in zip(made.values(), weights, strict=True):
            expected = torch.from_numpy(gguf.dequantize(blocks.data.numpy(), kind))
            torch.testing.assert_close(weight.rows(torch.arange(weight.outputs).int()), expected)


def test_another_type_is_held_in_bytes_and_the_plan_knows(wide, tmp_path, caplog):
    made, edit = with_blocks({"blk.0.ffn_down.weight": Type.Q3_K})
    with caplog.at_level(logging.INFO):
        planned = plan(write_gguf(wide, tmp_path / "m.gguf", Type.Q4_0, edit=edit))
    assert "no kernel for Q3_K" in caplog.text and "1 MiB more" in caplog.text
    assert planned.kv_dtype == torch.bfloat16
    model, [blocks] = load_model(planned), made.values()
    expected, rows = (
        blocks.restore(),
        model.layers[0].mlp.down_proj.weight.rows(torch.arange(256).int()),
    )
    assert (rows - expected).abs().max() < expected.abs().max() / 250
    weights = [w for op in model.walk() if isinstance(w := getattr(op, "weight", 0), KernelWeight)]
    held = sum(operand.nbytes for weight in weights for operand in weight.operands)
    assert held <= planned.sizes.weights < 1.1 * held


def test_the_check_at_start_takes_each_type_and_few_layers(tmp_path):
    folder = write_tiny(tmp_path / "original", num_hidden_layers=8, **IN_BLOCKS)

    def kind(name):  # no two layers are alike
        layer = int(name.split(".")[1]) if name.startswith("blk") else 0
        bits = {"attn_q.": 1, "attn_k.": 2, "ffn_up.": 4}
        if name == "blk.6.ffn_down.weight":
            return Type.Q5_0
        return Type.Q4_0 if any(k in name and layer & b for k, b in bits.items()) else Type.Q8_0

    sample = load_sample(plan(write_gguf(folder, tmp_path / "m.gguf", kind)), 100)
    assert [layer.path for layer in sample.layers] == ["layers.0", "layers.1", "layers.6"]


def test_an_int8_cache_is_balanced_as_for_safetensors(wide, tmp_path):
    plant_outliers(folder := shutil.copytree(wide, tmp_path / "original"))

    def balance(path):
        ops = load_model(plan(path, kv_cache_dtype="int8")).walk()
        return next(op.cache.balance for op in ops if isinstance(op.cache_spec, KVSpec))

    def edit(tensors):  # Q8_0 would lose the columns that were made small
        tensors["blk.0.attn_norm.weight"][[35, 200]] /= 1024
        for part in "qkv":
            tensors[f"blk.0.attn_{part}.weight"][:, [35, 200]] *= 1024

    path = write_gguf(folder, tmp_path / "m.gguf", Type.Q8_0, edit=edit)
    torch.testing.assert_close(balance(path), balance(folder), rtol=0.02, atol=0)


def test_an_unquantized_file_can_be_quantized(original, q8, tmp_path):
    path = write_gguf(original, tmp_path / "m.gguf", Type.BF16)
    from_file, from_folder = (eager(model, quantization="int8") for model in (path, original))
    expected = from_folder.generate("Hi", GREEDY)
    assert essence(from_file.generate("Hi", GREEDY)) == essence(expected)
    assert quantize_to(path, tmp_path / "small") < 0.1
    small, messages = eager(tmp_path / "small"), [{"role": "user", "content": "Hi 12"}]
    [ours], [theirs] = (llm.chat(messages, GREEDY) for llm in (small, from_folder))
    assert ours.prompt_token_ids == theirs.prompt_token_ids
    assert small._engine.validator.eos_token_ids == {257}
    with pytest.raises(StartError, match="in gguf already"):
        plan(q8, quantization="int4")


@pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss", "granitemoehybrid"])
def test_quantizing_puts_together_what_the_converter_took_apart(tmp_path, family):
    folder = write_tiny(tmp_path / "original", family, spread=0.1)
    path = write_gguf(folder, tmp_path / "m.gguf", Type.BF16)
    expected = quantize_to(folder, tmp_path / "from folder")
    assert quantize_to(path, tmp_path / "small") == pytest.approx(expected, rel=0.2)
    assert errors(eager(tmp_path / "small"), folder).mean() < 0.2


def test_flags_may_name_the_format(original, q8, tmp_path):
    assert eager(q8, quantization="gguf", load_format="gguf").generate("Hi", GREEDY)
    path = write_gguf(original, tmp_path / "m.gguf", Type.F16)
    assert plan(path, quantization="gguf").dtype == torch.float32
    with pytest.raises(StartError, match="gguf is for checkpoints in that format"):
        plan(original, quantization="gguf")


def test_it_drafts(original, q8):
    drafting = eager(original, speculative_config={"model": str(q8), "num_speculative_tokens": 3})
    expected = eager(original).generate("Hi", GREEDY)
    assert essence(drafting.generate("Hi", GREEDY)) == essence(expected)


def test_defaults_come_from_the_file_and_flags_overrule_it(original, tmp_path):
    metadata = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    metadata |= {"tokenizer.ggml.eot_token_id": 7, "tokenizer.ggml.pre": "unheard-of"}
    path = write_gguf(original, tmp_path / "m.gguf", Type.Q8_0, metadata)
    (tmp_path / "generation_config.json").write_text('{"top_k": 1}')  # another model's
    with pytest.raises(StartError, match=r"pre-tokenizer 'unheard-of'.*--tokenizer"):
        eager(path)
    flags = {
        "hf_overrides": {"max_position_embeddings": 99},
        "chat_template": "{{ messages[0].content }}!",
    }
    llm = eager(path, tokenizer=str(original), **flags)
    defaults, validator = llm.get_default_sampling_params(), llm._engine.validator
    assert (defaults.temperature, defaults.top_k) == (0.6, 20)
    assert (validator.eos_token_ids, validator.max_len) == ({7, 257}, 99)
    assert len(llm.chat([{"role": "user", "content": "Hi"}], GREEDY)[0].prompt_token_ids) == 3


def test_a_default_that_we_lack_gets_a_warning(original, tmp_path, caplog):
    metadata = {"general.sampling.mirostat": 2}
    eager(write_gguf(original, tmp_path / "m.gguf", metadata=metadata))
    assert "general.sampling.mirostat is not implemented" in caplog.text


def test_suppressed_tokens_are_never_drawn(original, tmp_path):
    def reply(path, **settings):
        return [*eager(path, **settings).generate([[5, 6, 7]], GREEDY)[0].outputs[0].token_ids]

    usual = reply(original)
    shutil.copytree(original, folder := tmp_path / "copy")
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": usual[:2]}))
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    theirs = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=len(usual))[0, 3:].tolist()
    assert reply(folder, dtype="float32") == theirs != usual
    assert reply(folder, override_generation_config={"suppress_tokens": []}) == usual
    metadata = {"tokenizer.ggml.suppress_tokens": usual[:2]}
    assert reply(write_gguf(original, tmp_path / "m.gguf", Type.BF16, metadata)) == reply(folder)


def test_an_embedding_model_pools_as_its_file_says(original, tmp_path):
    metadata = {"qwen3.pooling_type": 3, "tokenizer.ggml.add_eos_token": True}
    llm = eager(write_gguf(original, tmp_path / "m.gguf", Type.BF16, metadata))
    ids = llm.get_tokenizer().encode("Hi")
    [ours], [theirs] = llm.embed("Hi"), eager(original, pooler_config={}).embed([ids])
    assert ids[-1] == 257 and ours.outputs.embedding == theirs.outputs.embedding


def test_a_warm_start_needs_no_transformers(q8, tmp_path):
    llm = eager(q8, cache_dir=str(tmp_path))
    [cold] = llm.generate("Hi", GREEDY)
    llm._engine.prepared.finish()
    program = (
        "import sys; from corelm import LLM, SamplingParams\n"
        "llm = LLM(sys.argv[1], cache_dir=sys.argv[2], enforce_eager=True)\n"
        "[reply] = llm.generate('Hi', SamplingParams(temperature=0, max_tokens=8))\n"
        "assert 'transformers' not in sys.modules\n"
        "print(list(reply.outputs[0].token_ids))"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, q8, tmp_path], timeout=120)
    assert json.loads(printed) == list(cold.outputs[0].token_ids)


def test_a_fingerprint_covers_all_that_shapes_a_result(original, q8, tmp_path):
    def of(model, template=None, **settings):
        engine = EngineConfig(model=str(model), **settings)
        return model_fingerprint(engine, ChatConfig(chat_template=template))

    copy = shutil.copytree(original, tmp_path / "copy")
    assert of(copy) == of(original) and of(q8) == of(shutil.copy(q8, tmp_path / "blob"))
    prints = [of(q8), of(q8, "{{ 1 }}"), of(q8, tokenizer=str(copy)), of(copy)]
    edit_json(copy / "config.json", rms_norm_eps=0.1)
    prints.append(of(copy))
    (copy / "chat_template.jinja").write_text("{{ 1 }}")
    prints.append(of(copy))
    (tmp_path / "blob").write_bytes(q8.read_bytes().replace(b"[assistant]", b"[Assistant]"))
    assert len({*prints, of(tmp_path / "blob")}) == 7

#!/usr/bin/env python3
"""Write a GGUF file with a published model's shapes and tensor types, and seeded random weights.

    gemma4-e2b  Gemma 4 E2B in Q4_K_M: 3.4 GB.
    lfm2-1.2b   LFM2-1.2B in Q4_K_M: 0.7 GB.
    gpt-oss-4   Four of gpt-oss-20b's 24 layers, with experts in MXFP4 and the rest in Q8_0: 3 GB.

It costs what the real one costs, and says nothing. Its blocks are drawn, not quantized, so this
takes seconds. Its tokens are made up.
"""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType, TokenType
from numpy.typing import NDArray
from tokenizers.pre_tokenizers import ByteLevel

Keys = dict[str, Any]
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
rng = np.random.default_rng(0)


class Drawn(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type: Type = Type.F32
    spread: float = 0.02
    mean: float | NDArray[Any] = 0.0  # of floats


def matrix(name: str, *shape: int, kind: Type = Type.Q4_K, spread: float = 0.02) -> Drawn:
    return Drawn(f"{name}.weight", shape, kind, spread)


def norm(name: str, size: int, mean: float = 1.0) -> Drawn:
    return Drawn(f"{name}.weight", (size,), spread=0.0, mean=mean)


def mixed(index: int, count: int) -> Type:
    """Q4_K_M's type for the values and the down projections: half of them get more bits."""
    is_inner = count // 8 <= index < 7 * count // 8
    return Type.Q4_K if is_inner and (index - count // 8) % 3 < 2 else Type.Q6_K


def attention(
    block: str, hidden: int, queries: int, keys: int, kind: Type, value_kind: Type
) -> Iterator[Drawn]:
    yield matrix(f"{block}.attn_q", queries, hidden, kind=kind)
    yield matrix(f"{block}.attn_k", keys, hidden, kind=kind)
    yield matrix(f"{block}.attn_v", keys, hidden, kind=value_kind)
    yield matrix(f"{block}.attn_output", hidden, queries, kind=kind)


def mlp(block: str, hidden: int, width: int, down_kind: Type) -> Iterator[Drawn]:
    yield norm(f"{block}.ffn_norm", hidden)
    yield matrix(f"{block}.ffn_gate", width, hidden)
    yield matrix(f"{block}.ffn_up", width, hidden)
    yield matrix(f"{block}.ffn_down", hidden, width, kind=down_kind)


def gemma4_e2b() -> tuple[str, Keys, list[Drawn]]:
    vocab, hidden, layers, shared, inputs = 262144, 1536, 35, 20, 256
    slides = [index % 5 < 4 for index in range(layers)]
    widths = [6144] * (layers - shared) + [12288] * shared
    keys = {
        "block_count": layers,
        "context_length": 131072,
        "embedding_length": hidden,
        "embedding_length_per_layer_input": inputs,
        "feed_forward_length": widths,
        "final_logit_softcapping": 30.0,
        "attention.head_count": 8,
        "attention.head_count_kv": 1,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.shared_kv_layers": shared,
        "attention.sliding_window": 512,
        "attention.sliding_window_pattern": slides,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys |= {key: 512, f"{key}_swa": 256}
    tensors = [
        matrix("token_embd", vocab, hidden, kind=Type.Q6_K),
        matrix("per_layer_token_embd", vocab, layers * inputs, kind=Type.Q6_K),
        matrix("per_layer_model_proj", layers * inputs, hidden, kind=Type.BF16),
        norm("per_layer_proj_norm", inputs),
        norm("output_norm", hidden),
        Drawn("rope_freqs.weight", (256,), spread=0.0, mean=np.repeat([1, 1e30], [64, 192])),
    ]
    for index, width in enumerate(widths):
        block, size, kind = f"blk.{index}", 256 if slides[index] else 512, mixed(index, layers)
        norms = "attn_norm", "post_attention_norm", "post_ffw_norm", "post_norm"
        tensors += [
            *(norm(f"{block}.{name}", hidden) for name in norms),
            *attention(block, hidden, 8 * size, size, Type.Q4_K, kind),
            norm(f"{block}.attn_q_norm", size),
            norm(f"{block}.attn_k_norm", size, size**-0.5),  # the scores have no other scale
            *mlp(block, hidden, width, kind),
            matrix(f"{block}.inp_gate", inputs, hidden),
            matrix(f"{block}.proj", hidden, inputs),
            norm(f"{block}.layer_output_scale", 1, 0.8),
        ]
    return "gemma4", keys, tensors


def lfm2_1_2b() -> tuple[str, Keys, list[Drawn]]:
    hidden, width, layers, attending = 2048, 8192, 16, [2, 5, 8, 10, 12, 14]
    keys = {
        "block_count": layers,
        "context_length": 128000,
        "embedding_length": hidden,
        "feed_forward_length": width,
        "attention.head_count": 32,
        "attention.head_count_kv": [8 * (index in attending) for index in range(layers)],
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 1e6,
        "shortconv.l_cache": 3,
    }
    tensors = [matrix("token_embd", 65536, hidden, kind=Type.Q6_K), norm("token_embd_norm", hidden)]
    for index in range(layers):
        block = f"blk.{index}"
        tensors += [norm(f"{block}.attn_norm", hidden)]
        tensors += mlp(block, hidden, width, mixed(index, layers))
        if index in attending:
            kind = mixed(attending.index(index), len(attending))
            tensors += attention(block, hidden, hidden, 512, Type.Q4_K, kind)
            tensors += [norm(f"{block}.attn_{part}_norm", 64) for part in "qk"]
        else:
            tensors += [
                matrix(f"{block}.shortconv.in_proj", 3 * hidden, hidden),
                matrix(f"{block}.shortconv.conv", hidden, 3, kind=Type.F32, spread=0.5),
                matrix(f"{block}.shortconv.out_proj", hidden, hidden),
            ]
    return "lfm2", keys, tensors


def gpt_oss_4() -> tuple[str, Keys, list[Drawn]]:
    vocab, hidden, layers, experts = 201088, 2880, 4, 32
    keys = {
        "block_count": layers,
        "context_length": 131072,
        "embedding_length": hidden,
        "feed_forward_length": hidden,
        "expert_count": experts,
        "expert_used_count": 4,
        "expert_feed_forward_length": hidden,
        "attention.head_count": 64,
        "attention.head_count_kv": 8,
        "attention.key_length": 64,
        "attention.value_length": 64,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.sliding_window": 128,
        "rope.freq_base": 150000.0,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 4096,
    }
    tensors = [
        # A token outweighs what the layers add, so that the routers choose about evenly.
        matrix("token_embd", vocab, hidden, kind=Type.Q8_0, spread=4.0),
        matrix("output", vocab, hidden, kind=Type.Q8_0),
        norm("output_norm", hidden),
    ]
    for block in (f"blk.{index}" for index in range(layers)):
        matrices = [
            *attention(block, hidden, 4096, 512, Type.Q8_0, Type.Q8_0),
            matrix(f"{block}.ffn_gate_inp", experts, hidden, kind=Type.F32),
            *(
                matrix(f"{block}.ffn_{part}_exps", experts, hidden, hidden, kind=Type.MXFP4)
                for part in ("gate", "up", "down")
            ),
        ]
        tensors += matrices
        tensors += [Drawn(own.name.replace("weight", "bias"), own.shape[:-1]) for own in matrices]
        tensors += [norm(f"{block}.{name}_norm", hidden) for name in ("attn", "post_attention")]
        tensors += [Drawn(f"{block}.attn_sinks.weight", (64,), spread=1.0)]
    return "gpt-oss", keys, tensors


MODELS = {"gemma4-e2b": gemma4_e2b, "lfm2-1.2b": lfm2_1_2b, "gpt-oss-4": gpt_oss_4}


def vocabulary(architecture: str, size: int) -> Keys:
    if architecture == "gemma4":
        space, single = "\u2581", [f"<0x{byte:02X}>" for byte in range(256)]
        keys: Keys = {"model": "gemma4", "add_space_prefix": False}
        types, single = [TokenType.BYTE] * 256, [*single, space, "w"]
    else:
        space, single, types = "\u0120", sorted(ByteLevel.alphabet()), []
        keys = {"model": "gpt2", "pre": "lfm2" if architecture == "lfm2" else "gpt-4o"}
    tokens = ["<pad>", "<eos>", "<bos>", *single, f"{space}w"]
    tokens += [f"{space}w{index}" for index in range(len(tokens), size)]
    types = [TokenType.CONTROL] * 3 + types
    types += [TokenType.NORMAL] * (size - len(types))
    keys |= {"tokens": tokens, "token_type": [*map(int, types)], "merges": [f"{space} w"]}
    return keys | {"eos_token_id": 1, "bos_token_id": 2}


def draw(tensor: Drawn) -> NDArray[Any]:
    """Blocks have uniform codes, and scales that give them about the spread and a mean of 0."""
    if tensor.type in (Type.F32, Type.BF16):
        floats = rng.standard_normal(tensor.shape) * tensor.spread + tensor.mean
        return gguf.quantize(floats.astype(np.float32), tensor.type)
    weights, size = gguf.GGML_QUANT_SIZES[tensor.type]
    words = rng.bit_generator.random_raw(math.prod(tensor.shape) // weights * size // 8)
    blocks, spread = np.asarray(words).view(np.uint8).reshape(-1, size), tensor.spread

    def halves(*values: float) -> NDArray[np.uint8]:
        return np.array(values, np.float16).view(np.uint8)

    if tensor.type == Type.Q4_K:  # each group's scale and minimum are 48
        step = spread / (48 * 4.6)
        blocks[:, :16] = [*halves(step, 7.5 * step), *[0xF0] * 8, *[0] * 4]
    elif tensor.type == Type.Q6_K:  # the groups' scales stay random
        blocks[:, -2:] = halves(spread / (74 * 18.5))
    elif tensor.type == Type.Q8_0:  # no quantizer writes -128
        np.maximum(blocks.view(np.int8), -127, out=blocks.view(np.int8))
        blocks[:, :2] = halves(spread / 74)
    else:
        blocks[:, 0] = 127 + round(math.log2(spread / 2.9))
    return blocks


def write(model: str, path: Path) -> None:
    architecture, own, tensors = MODELS[model]()
    tokenizer = vocabulary(architecture, tensors[0].shape[0])
    keys = {f"{architecture}.{key}": value for key, value in own.items()}
    keys |= {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()}
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_chat_template(TEMPLATE)
    for key, value in keys.items():
        kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for tensor in tensors:
        size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, tensor.type))
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, tensor.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors:
        writer.write_tensor_data(draw(tensor))
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("path", type=Path)
    write(**vars(parser.parse_args()))

"""Gemma 4's text model: Gemma 3's outline, with per-layer embeddings, larger heads in the layers
without a window, last layers that reuse earlier keys and values, and optional experts."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from corelm.configs.errors import not_implemented
from corelm.configs.model import ModelConfig, require_positive
from corelm.configs.ops import OpConfig
from corelm.model.families.gemma3 import GeGLU
from corelm.model.families.qwen3_moe import declare_experts
from corelm.model.layers import ALL_ROWS, CausalLM, LayerStack, Rows, Stream
from corelm.model.proportional_rope import proportional_rope
from corelm.ops.attention import PagedAttention
from corelm.ops.attention_variants import NO_KEYS, ReusingAttention, SharingAttention
from corelm.ops.capped_head import CappedHead
from corelm.ops.elementwise import Add
from corelm.ops.experts import Gate, Router, Rule
from corelm.ops.layer import Layer
from corelm.ops.layout import BatchLayout
from corelm.ops.linear import FusedLinear, Linear
from corelm.ops.norms import RMSNorm
from corelm.ops.per_layer import MappedEmbedding, PerLayerGate
from corelm.ops.rotary import RotaryEmbedding
from corelm.ops.scaling import LearnedScale, ScaledEmbedding, ScaledRMSNorm, UnitRMSNorm
from corelm.ops.vocabulary import VocabHead

EXPERT_KEYS = ("moe_intermediate_size", "num_experts", "top_k_experts")
OTHER_PARTS = ("vision_tower.", "audio_tower.", "embed_vision.", "embed_audio.", "vision_embedder.")
HEAD_KEYS = {"head_dim", "num_key_value_heads"}  # which may differ from layer to layer


class Gemma4Attention(Layer):
    """With a ReusingAttention, it computes only queries."""

    def __init__(self, config: ModelConfig, ops: OpConfig, attn: PagedAttention) -> None:
        hidden, size, source = config.hidden_size, config.head_size, config.source
        widths = {"q_proj": config.num_heads * size}
        if attn.cache_spec:
            widths["k_proj"] = config.num_kv_heads * size
            self.k_norm = RMSNorm(ops, size, config.norm_eps)
            self.v_norm = UnitRMSNorm(ops, size, config.norm_eps)
        if attn.cache_spec and (config.window or not source.attention_k_eq_v):
            widths["v_proj"] = widths["k_proj"]
        self.qkv_proj = FusedLinear(ops, hidden, source.attention_bias, **widths)
        self.q_norm = RMSNorm(ops, size, config.norm_eps)
        self.rotary_emb = RotaryEmbedding(ops, size, config.rope)
        self.attn, self.head_size = attn, size
        self.o_proj = Linear(ops, widths["q_proj"], hidden, source.attention_bias)

    def forward(self, x: Tensor, layout: BatchLayout) -> Tensor:
        q, *kv = self.qkv_proj.heads(x, self.head_size)  # one projection may give both k and v
        k = self.k_norm(kv[0]) if kv else q[:, :0]
        q, k = self.rotary_emb(self.q_norm(q), k, layout.positions, layout.text_lengths)
        k, v = (k, self.v_norm(kv[-1])) if kv else (NO_KEYS, NO_KEYS)
        return self.o_proj(self.attn(q, k, v, layout))


class Gemma4Router(Layer):
    def __init__(self, config: ModelConfig, ops: OpConfig, count: int) -> None:
        hidden = config.hidden_size
        self.norm = ScaledRMSNorm(ops, hidden, config.norm_eps, hidden**-0.5)
        self.norm.parameters = (self.norm.parameters[0]._replace(name="{parent}.scale"),)
        self.proj = Router(ops, hidden, count)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj(self.norm(x))


class Gemma4Layer(Layer):
    def __init__(self, config: ModelConfig, ops: OpConfig, attn: PagedAttention) -> None:
        source, hidden, eps = config.source, config.hidden_size, config.norm_eps
        self.reuses = not attn.cache_spec
        width = config.intermediate_size * (2 if self.reuses and source.use_double_wide_mlp else 1)
        self.input_layernorm = RMSNorm(ops, hidden, eps)
        self.self_attn = Gemma4Attention(config, ops, attn)
        self.post_attention_layernorm = RMSNorm(ops, hidden, eps)
        self.pre_feedforward_layernorm = RMSNorm(ops, hidden, eps)
        self.mlp = GeGLU(replace(config, intermediate_size=width), ops)
        self.post_feedforward_layernorm = RMSNorm(ops, hidden, eps)
        self.scale = LearnedScale(ops, hidden, "{parent}.layer_scalar")
        self.has_experts, self.input_size = (
            source.enable_moe_block,
            source.hidden_size_per_layer_input,
        )
        if self.has_experts:
            self.experts = declare_experts(config, ops, EXPERT_KEYS, Rule(gate=Gate.GELU))
            self.experts.declare(
                "factors", self.experts.count, name="{parent}.router.per_expert_scale"
            )
            self.router = Gemma4Router(config, ops, self.experts.count)
            self.pre_feedforward_layernorm_2 = RMSNorm(ops, hidden, eps)
            self.post_feedforward_layernorm_1 = RMSNorm(ops, hidden, eps)
            self.post_feedforward_layernorm_2 = RMSNorm(ops, hidden, eps)
        self.add = Add(ops)
        if self.input_size:
            self.token_input_shape = len(config.layer_types), self.input_size
            self.per_layer_input_gate = Linear(ops, hidden, self.input_size)
            self.gate = PerLayerGate(ops, config.layer)
            self.per_layer_projection = Linear(ops, self.input_size, hidden)
            self.post_per_layer_input_norm = RMSNorm(ops, hidden, eps)

    def forward(
        self, x: Tensor, residual: Tensor, layout: BatchLayout, rows: Rows = ALL_ROWS
    ) -> Stream:
        x, residual = self.input_layernorm(x, residual)
        x = self.post_attention_layernorm(self.self_attn(x, layout)[rows])
        x, residual = self.pre_feedforward_layernorm(x, residual[rows])
        x = self.mlp(x)
        if self.has_experts:
            sparse = self.experts(self.pre_feedforward_layernorm_2(residual), self.router(residual))
            x = self.add(
                self.post_feedforward_layernorm_1(x), self.post_feedforward_layernorm_2(sparse)
            )
        x = self.post_feedforward_layernorm(x)
        if self.input_size:
            residual = self.add(x, residual)
            x = self.gate(self.per_layer_input_gate(residual), layout.token_inputs[rows])
            x = self.post_per_layer_input_norm(self.per_layer_projection(x))
        return self.scale(x), self.scale(residual)


@CausalLM.register("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text")
class Gemma4(CausalLM):
    architectures = {
        f"Gemma4{kind}For{task}"
        for kind in ("", "Unified")
        for task in ("CausalLM", "ConditionalGeneration")
    }
    implemented_keys = {"hidden_activation", "attention_bias", "final_logit_softcapping"}
    implemented_keys |= {"vocab_size_per_layer_input", "hidden_size_per_layer_input"}
    implemented_keys |= {"attention_k_eq_v", "num_kv_shared_layers", "use_double_wide_mlp"}
    implemented_keys |= {"use_bidirectional_attention", "enable_moe_block", *EXPERT_KEYS}
    tensor_prefixes = ("model.language_model", "model")

    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        source, vocab_size, hidden = config.source, config.vocab_size, config.hidden_size
        config.require("use_bidirectional_attention", None, "vision")
        require_positive(source, "final_logit_softcapping")
        self.embed_tokens = ScaledEmbedding(ops, vocab_size, hidden, hidden**0.5)
        self.layers = self._declare_layers(config, ops)
        self.norm = RMSNorm(ops, hidden, config.norm_eps)
        sizes, cap = (vocab_size, hidden), source.final_logit_softcapping
        self.lm_head = CappedHead(ops, *sizes, cap) if cap else VocabHead(ops, *sizes)
        self.input_size = size = source.hidden_size_per_layer_input
        if size:
            config.require("vocab_size_per_layer_input", vocab_size)
            outer, width = ops.uncompiled(), len(self.layers) * size
            self.embed_tokens_per_layer = MappedEmbedding(outer, vocab_size, width)
            self.per_layer_model_projection = Linear(outer, hidden, width)
            # A larger epsilon stands for dividing the projection by the root of `hidden` first.
            self.per_layer_projection_norm = ScaledRMSNorm(
                outer, size, config.norm_eps * hidden, 0.5**0.5
            )
            self.add = Add(outer, (size / 2) ** 0.5)

    def _declare_layers(self, config: ModelConfig, ops: OpConfig) -> list[Layer]:
        """The layers that reuse a cache take that of the last layer of their type that has one."""
        kinds = config.layer_types
        with_cache = len(kinds) - config.source.num_kv_shared_layers
        last = {kind: index for index, kind in enumerate(kinds[: max(0, with_cache)])}
        if with_cache > len(kinds) or last.keys() != {*kinds}:
            raise not_implemented(f"num_kv_shared_layers {config.source.num_kv_shared_layers}")
        layers: list[Gemma4Layer] = []
        for own, kind in zip(map(with_own_heads, config.layer_configs()), kinds, strict=True):
            is_shared = own.layer == last[kind] and kind in kinds[with_cache:]
            attn = (SharingAttention if is_shared else PagedAttention)(
                ops, own.num_kv_heads, own.head_size, 1.0, own.window
            )
            if own.layer >= with_cache:
                attn = ReusingAttention(ops, layers[last[kind]].self_attn.attn)
            layers.append(Gemma4Layer(own, ops, attn))
        # Published checkpoints hold key and value projections for those layers too.
        unused = [
            f"layers.{i}.self_attn.{kv}_" for i in range(with_cache, len(kinds)) for kv in "kv"
        ]
        roots = "model.language_model.", "model.", ""
        self.skipped_tensors = tuple(
            root + name for root in roots for name in (*unused, *OTHER_PARTS)
        )
        return [*layers]

    def forward(self, token_ids: Tensor, layout: BatchLayout, rows: Tensor) -> Tensor:
        """The layers that reuse a cache write none, so they need only the wanted rows."""
        x = self.embed_tokens(token_ids)
        if self.input_size:
            layout = layout._replace(token_inputs=self._per_layer_inputs(token_ids, x))
        layers = self.stack.layers
        reusing = [layer for layer in layers if isinstance(layer, Gemma4Layer) and layer.reuses]
        if not (reusing and isinstance(rows, Tensor)):
            return self.norm(*self.stack(x, layout, rows))[0]
        stream = LayerStack(layers[: -len(reusing)], self.stack.run_layer)(x, layout, rows)
        layout = layout_of_rows(layout, rows)
        for layer in reusing if len(rows) else ():
            stream = self.stack.run_layer(layer, *stream, layout)
        return self.norm(*stream)[0]

    def _per_layer_inputs(self, token_ids: Tensor, x: Tensor) -> Tensor:
        parts = self.per_layer_model_projection(x), self.embed_tokens_per_layer(token_ids)
        projected, learned = (part.unflatten(1, (-1, self.input_size)) for part in parts)
        return self.add(self.per_layer_projection_norm(projected), learned)

    @classmethod
    def adapt_config(cls, source: Any) -> None:
        if others := (source.per_layer_attributes or set()) - HEAD_KEYS:
            raise not_implemented(f"{min(others)} in per_layer_config")
        heads = [(own.num_key_value_heads, own.head_dim) for own in source.per_layer_config]
        source.per_layer_config, source.layer_heads = None, heads
        if source.model_type == "gemma4_unified_text":
            source.hidden_size_per_layer_input, source.enable_moe_block = 0, False


def with_own_heads(config: ModelConfig) -> ModelConfig:
    (kv_heads, size), kind = (
        config.source.layer_heads[config.layer],
        config.layer_types[config.layer],
    )
    settings = config.source.rope_parameters[kind]
    if min(kv_heads, size) < 1 or size % 2 or config.num_heads % kv_heads:
        raise not_implemented(f"{kv_heads} KV heads of {size} features")
    if settings["rope_type"] not in ("default", "proportional"):
        raise not_implemented(f"rope_type {settings['rope_type']}")
    if settings["rope_type"] == "default":
        settings = {"rope_theta": settings["rope_theta"]}
    rope = proportional_rope(settings, size, config.rope.max_positions)
    return replace(config, num_kv_heads=kv_heads, head_size=size, rope=rope)


def layout_of_rows(layout: BatchLayout, rows: Tensor) -> BatchLayout:
    """Each sequence's wanted rows are its last, so their positions are still consecutive."""
    return layout._replace(
        positions=layout.positions[rows],
        starts=torch.searchsorted(rows, layout.starts, out_int32=True),
        snapshots=layout.snapshots[rows],
        text_lengths=layout.text_lengths[rows],
        token_inputs=layout.token_inputs[rows] if len(layout.token_inputs) else layout.token_inputs,
    )

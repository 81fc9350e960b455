"""Qwen3.5's text model: Gated DeltaNet in most layers, and attention with a gate in the rest."""

from torch import Tensor

from corelm.configs.errors import not_implemented
from corelm.configs.model import ModelConfig
from corelm.configs.ops import OpConfig
from corelm.model.families.qwen3 import SwiGLU
from corelm.model.layers import ALL_ROWS, CausalLM, Rows, Stream
from corelm.ops.attention import PagedAttention
from corelm.ops.gates import RMSNormGated, SigmoidAndMul
from corelm.ops.layer import Layer
from corelm.ops.layout import BatchLayout
from corelm.ops.linear import FusedLinear, Linear
from corelm.ops.recurrent import CausalConv1d, GatedDeltaRule
from corelm.ops.rotary import RotaryEmbedding
from corelm.ops.scaling import GemmaRMSNorm
from corelm.ops.vocabulary import Embedding, VocabHead

DELTA_NET_KEYS = (
    "linear_num_key_heads",
    "linear_key_head_dim",
    "linear_num_value_heads",
    "linear_value_head_dim",
    "linear_conv_kernel_dim",
)


class GatedAttention(Layer):
    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        hidden, head_size, bias = config.hidden_size, config.head_size, config.source.attention_bias
        q_size, kv_size = config.num_heads * head_size, config.num_kv_heads * head_size
        self.qkv_proj = FusedLinear(
            ops, hidden, bias, q_proj=2 * q_size, k_proj=kv_size, v_proj=kv_size
        )
        self.q_norm = GemmaRMSNorm(ops, head_size, config.norm_eps)
        self.k_norm = GemmaRMSNorm(ops, head_size, config.norm_eps)
        self.rotary_emb = RotaryEmbedding(ops, head_size, config.rope)
        self.attn = PagedAttention(ops, config.num_kv_heads, head_size)
        self.gate = SigmoidAndMul(ops)
        self.o_proj = Linear(ops, q_size, hidden, bias)
        self.head_size = head_size

    def forward(self, x: Tensor, layout: BatchLayout) -> Tensor:
        q_and_gate, k, v = self.qkv_proj.heads(x, self.head_size)
        q, gate = q_and_gate[:, 0::2], q_and_gate[:, 1::2]  # each head's gate follows its query
        q, k = self.rotary_emb(
            self.q_norm(q), self.k_norm(k), layout.positions, layout.text_lengths
        )
        x = self.attn(q, k, v, layout).view(gate.shape)
        return self.o_proj(self.gate(x, gate).flatten(1))


class GatedDeltaNet(Layer):
    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        sizes = [getattr(config.source, key) for key in DELTA_NET_KEYS]
        key_heads, self.key_size, heads, self.value_size, taps = sizes
        if min(sizes) < 1:
            raise not_implemented("a linear_* size below 1")
        if heads % key_heads:
            raise not_implemented(
                "a linear_num_value_heads that is no multiple of linear_num_key_heads"
            )
        keys, values = key_heads * self.key_size, heads * self.value_size
        self.qkv_widths = keys, keys, values
        self.in_proj = FusedLinear(
            ops,
            config.hidden_size,
            in_proj_qkv=2 * keys + values,
            in_proj_z=values,
            in_proj_a=heads,
            in_proj_b=heads,
        )
        self.conv1d = CausalConv1d(ops, 2 * keys + values, taps)
        self.delta_rule = GatedDeltaRule(ops, heads, self.key_size, self.value_size)
        self.norm = RMSNormGated(ops, self.value_size, config.norm_eps, norm_before_gate=True)
        self.out_proj = Linear(ops, values, config.hidden_size)

    def forward(self, x: Tensor, layout: BatchLayout) -> Tensor:
        qkv, z, a, b = self.in_proj.split(x)
        q, k, v = self.conv1d(qkv, layout).split_with_sizes(self.qkv_widths, 1)
        # Into heads. With `view`, torch.compile would need a second graph for a single token.
        q, k = (part.unfold(1, self.key_size, self.key_size) for part in (q, k))
        v, z = (part.unfold(1, self.value_size, self.value_size) for part in (v, z))
        return self.out_proj(self.norm(self.delta_rule(q, k, v, a, b, layout), z).flatten(1))


class HybridLayer(Layer):
    def __init__(self, config: ModelConfig, ops: OpConfig, mlp: Layer) -> None:
        self.is_recurrent = config.layer_types[config.layer] == "linear_attention"
        self.input_layernorm = GemmaRMSNorm(ops, config.hidden_size, config.norm_eps)
        if self.is_recurrent:
            self.linear_attn = GatedDeltaNet(config, ops)
        else:
            self.self_attn = GatedAttention(config, ops)
        self.post_attention_layernorm = GemmaRMSNorm(ops, config.hidden_size, config.norm_eps)
        self.mlp = mlp

    def forward(
        self, x: Tensor, residual: Tensor, layout: BatchLayout, rows: Rows = ALL_ROWS
    ) -> Stream:
        x, residual = self.input_layernorm(x, residual)
        x = self.linear_attn(x, layout) if self.is_recurrent else self.self_attn(x, layout)
        x, residual = self.post_attention_layernorm(x[rows], residual[rows])
        return self.mlp(x), residual


@CausalLM.register("qwen3_5", "qwen3_5_text")
class Qwen3_5(CausalLM):
    architectures = {"Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM"}
    implemented_keys = {"hidden_act", "attention_bias", "partial_rotary_factor", *DELTA_NET_KEYS}
    layer_types = {"full_attention", "linear_attention"}
    tensor_prefixes = ("model.language_model", "model")
    skipped_tensors = ("model.visual.", "mtp.")

    def __init__(self, config: ModelConfig, ops: OpConfig) -> None:
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = [HybridLayer(own, ops, self.mlp(own, ops)) for own in config.layer_configs()]
        self.norm = GemmaRMSNorm(ops, config.hidden_size, config.norm_eps)
        self.lm_head = VocabHead(ops, config.vocab_size, config.hidden_size)

    def mlp(self, config: ModelConfig, ops: OpConfig) -> Layer:
        return SwiGLU(config, ops)

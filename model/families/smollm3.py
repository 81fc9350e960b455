"""SmolLM3: Llama's architecture, with no position embedding (NoPE) in some layers."""

from torch import Tensor

from corelm.configs.errors import StartError
from corelm.configs.model import ModelConfig
from corelm.configs.ops import OpConfig
from corelm.model.families.llama import Llama, LlamaAttention
from corelm.model.families.qwen3 import DecoderLayer, SwiGLU
from corelm.model.layers import CausalLM
from corelm.ops.layer import Layer
from corelm.ops.layout import BatchLayout


class NoPEAttention(LlamaAttention):
    def __init__(self, config: ModelConfig, ops: OpConfig, qkv_bias: bool, o_bias: bool) -> None:
        super().__init__(config, ops, qkv_bias, o_bias)
        del self.rotary_emb

    def forward(self, x: Tensor, layout: BatchLayout) -> Tensor:
        return self.o_proj(self.attn(*self.qkv_proj.heads(x, self.head_size), layout))


@CausalLM.register("smollm3")
class SmolLM3(Llama):
    architectures = {"SmolLM3ForCausalLM"}
    implemented_keys = Llama.implemented_keys | {"no_rope_layers"}
    harmless_keys = {"no_rope_layer_interval", "use_sliding_window"}  # they become lists

    def decoder_layer(self, config: ModelConfig, ops: OpConfig) -> Layer:
        source, bias = config.source, config.source.attention_bias
        if len(source.no_rope_layers) < len(config.layer_types):
            raise StartError("config.json: no_rope_layers needs an entry for each layer")
        has_rope = source.no_rope_layers[config.layer]  # despite its name
        attention = (LlamaAttention if has_rope else NoPEAttention)(config, ops, bias, bias)
        return DecoderLayer(config, ops, attention, SwiGLU(config, ops, source.mlp_bias))

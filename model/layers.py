"""The decoder that all families share. A batch is flat: [tokens, hidden], in float32."""

from torch import Tensor
from tqdm import tqdm

from corelm.model.load.builder import Builder
from corelm.model.run.replay import LayerStack
from corelm.ops import BatchLayout, RotaryEmbedding, SiluAndMul


class MLP:
    def __init__(self, build: Builder, name: str, sizes: Tensor) -> None:
        config = build.config
        width, has_bias = config.intermediate_size, config.mlp_bias
        self.gate_up_proj, sizes = build.sized_linear(
            name, sizes, has_bias, gate_proj=width, up_proj=width
        )
        self.act_fn = SiluAndMul(build.ops)
        gate, up = sizes.chunk(2)
        self.down_proj = build.linear(name, gate * up, has_bias, down_proj=config.hidden_size)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down_proj(self.act_fn(self.gate_up_proj(x)))


class DecoderLayer:
    def __init__(self, build: Builder, index: int, rotary: RotaryEmbedding) -> None:
        name, hidden = f"{build.root}.layers.{index}", build.config.hidden_size
        self.input_layernorm = build.norm(f"{name}.input_layernorm", hidden)
        self.self_attn = build.mixers[index](build, name, self.input_layernorm.weight.abs(), rotary)
        self.post_attention_layernorm = build.norm(f"{name}.post_attention_layernorm", hidden)
        self.mlp = MLP(build, f"{name}.mlp", self.post_attention_layernorm.weight.abs())

    def forward(
        self, x: Tensor, residual: Tensor, layout: BatchLayout, rows: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The stream is x + residual. With `rows`, the others stop once they are in the cache."""
        x, residual = self.input_layernorm(x, residual)
        x = self.self_attn(x, layout, rows)
        x, residual = self.post_attention_layernorm(x, residual if rows is None else residual[rows])
        return self.mlp(x), residual


class Decoder:
    def __init__(self, build: Builder, show_progress: bool = False) -> None:
        config = build.config
        self.norm = build.norm(f"{build.root}.norm", config.hidden_size)
        self.embedding, self.lm_head = build.vocabulary(self.norm.weight.abs())
        rotary = RotaryEmbedding(
            build.ops, config.head_size, config.rope_frequencies, build.max_len, config.rope_gain
        )
        indices = tqdm(
            build.mixers,
            "Quantizing" if build.weight_bits else "Loading",
            leave=False,
            disable=None if show_progress else True,
        )
        self.layers = {index: DecoderLayer(build, index, rotary) for index in indices}
        self.stack = LayerStack(list(self.layers.values()), DecoderLayer.forward)

    def __call__(self, token_ids: Tensor, layout: BatchLayout, rows: Tensor) -> Tensor:
        """The final hidden states of `rows`, ready for the head."""
        table = self.embedding
        x = self.lm_head.embed(token_ids) if table is None else table[token_ids].float()
        return self.norm(*self.stack(x, layout, rows))[0]

"""Made-up inputs for one decoder layer, for tracing it and for estimating its sizes."""

import torch

from corelm.model.run.batch import Chunk, flatten
from corelm.ops.layer import Layer
from corelm.ops.layout import BatchLayout


def example_layout(layer: Layer, tokens: int) -> BatchLayout:
    """A layer that reads `token_inputs` states one token's shape as `token_input_shape`."""
    layout = flatten([Chunk([0], 0, [0, 0], 0)] * tokens)[1]
    return layout._replace(
        token_inputs=torch.ones(tokens, *getattr(layer, "token_input_shape", ()))
    )

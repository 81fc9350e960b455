"""A vocabulary in clusters, of which only the most promising are scored."""

import torch
from torch import Tensor

from corelm.configs.errors import StartError
from corelm.model.sources.base import Source
from corelm.ops.formats.weight import Weight

UNSCORED = -1e4  # the logit of every other token; the sampler refuses what is not finite


class ClusteredTable(Weight):
    def __init__(self, source: Source, table: Tensor, count: int, top_k: int) -> None:
        self.outputs, self.inputs = table.shape
        centroids = source.tensor("masked_embedding.centroids.weight", count, self.inputs)
        name = "masked_embedding.token_ordering"
        order = source.tensor(name, self.outputs, types=("I64", "I32")).long()
        if order.min() < 0 or order.max() >= self.outputs:
            raise StartError(f"the tensor {name} holds ids outside the vocabulary: fetch it again")
        self.centroids, self.top_k = centroids.to(torch.float32, copy=True), top_k
        self.token_ids = order.view(count, -1).clone()
        self.clusters = table[self.token_ids]  # [count, tokens, inputs]

    def native_product(self, x: Tensor) -> Tensor:
        logits = torch.full((len(x), self.outputs), UNSCORED)
        for row, chosen in enumerate((x @ self.centroids.T).topk(self.top_k).indices):
            rows = self.clusters.index_select(0, chosen).float()
            logits[row, self.token_ids[chosen]] = rows @ x[row]
        return logits

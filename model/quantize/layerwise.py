"""A model of which one decoder layer at a time is in memory."""

from collections.abc import Iterator

from tqdm import tqdm

from corelm.model.load.loader import Loader
from corelm.model.load.plan import ModelPlan
from corelm.ops.layer import Layer
from corelm.ops.runtime.memory import release_freed_memory


class LayerwiseModel:
    """`model` has its embedding and its head before `layers` starts, and again once it has ended.
    They are as the source has them, so most are read from the file as they are used."""

    def __init__(self, plan: ModelPlan) -> None:
        self.model, self.loader = plan.declare(), Loader(plan)
        for layer in self.model.other_outer_layers():
            self.loader.bind(layer)
        self._load_tables()

    def layers(self, action: str) -> Iterator[Layer]:
        """Each is bound, and is still to be prepared. `action` names the progress bar."""
        model = self.model
        del model.embed_tokens.weight, model.lm_head.weight
        for _ in tqdm(range(len(model.layers)), action, unit="layer", mininterval=2):
            self.loader.bind(layer := model.layers.pop(0))
            yield layer
            release_freed_memory()
        self._load_tables()

    def _load_tables(self) -> None:
        tables = self.loader.read_tables(self.model)
        self.model.embed_tokens.load(tables[0])
        self.model.lm_head.load(tables[-1])

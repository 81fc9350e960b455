"""Plans a draft model beside the served one: its checkpoint, its tokenizer and its memory."""

from dataclasses import replace

from corelm.configs.engine import EngineConfig
from corelm.configs.errors import StartError
from corelm.configs.speculation import Speculation
from corelm.model.load.memory import Footprint, logits_bytes
from corelm.model.load.plan import ModelPlan, plan_model
from corelm.model.prepared.cache import PreparedCache
from corelm.server.text.tokenizer import Tokenizer

# For a draft model with recurrent layers: two for each sequence that it drafts for.
DRAFT_SLOTS = 8


def plan_draft(
    settings: EngineConfig, speculation: Speculation, prepared: PreparedCache
) -> ModelPlan:
    """Its cache is settled later, by the served model's. It is never compiled."""
    own = settings
    if speculation.model:
        own = replace(own, model=speculation.model, revision=speculation.revision, hf_overrides={})
    try:
        own = replace(
            own,
            quantization=speculation.quantization,
            enforce_eager=True,
            max_model_len=1,
            kv_cache_memory_bytes=None,
        )
        plan = plan_model(own, prepared.for_draft(own), is_draft=True)
    except StartError as error:
        raise StartError(f"--speculative-config: the draft model: {error}") from error
    if not speculation.model and (
        plan.source.quantization or own.quantization == settings.quantization
    ):
        raise StartError(
            "--speculative-config: a copy with the model's own bits cannot be faster: "
            "name a smaller model, or fewer bits"
        )
    return plan


def added_memory(plan: ModelPlan, speculation: Speculation) -> Footprint:
    """A copy of the served model uses that model's caches."""
    weights, _, block, state = plan.sizes
    logits = logits_bytes(plan.config.vocab_size)
    if speculation.model:
        return Footprint(weights + DRAFT_SLOTS * state, logits, block, 0)
    return Footprint(weights, logits, 0, 0)


def check_tokenizer(name: str, plan: ModelPlan, served: Tokenizer) -> None:
    """One may have more tokens than the other, as Qwen3's has over Qwen2.5's."""
    own = Tokenizer(plan.source.tokenizer_folder, plan.prepared)
    fewer, more = sorted((each.backend.get_vocab() for each in (own, served)), key=len)
    if differing := [token for token, token_id in fewer.items() if more.get(token) != token_id]:
        raise StartError(
            f"--speculative-config: the tokenizer of {name} differs from the served model's, as in "
            f"the token {min(differing, key=fewer.__getitem__)!r}: name a model of the same family"
        )

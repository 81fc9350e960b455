"""The oracle, transformers in float32 on the same weights, and our distance from it."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from corelm import LLM, SamplingParams
from corelm.configs.engine import EngineConfig
from corelm.model.check.against_transformers import mean_divergence, transformers_model
from corelm.model.load.plan import plan_model
from corelm.model.run.batch import Chunk, flatten
from tests.texts import WINDOW, prose_windows

SCORED = 255  # the last tokens of a window, as in llama-perplexity


@torch.inference_mode()
def transformers_logprobs(model: str, windows: list[list[int]], dtype: torch.dtype) -> torch.Tensor:
    """Of each token after a window's first."""
    network: Any = AutoModelForCausalLM.from_pretrained(
        model, dtype=dtype, experts_implementation="eager"
    )
    parts = []
    for ids in map(torch.tensor, windows):
        logprobs = network(ids[None]).logits[0, :-1].float().log_softmax(dim=-1)
        parts.append(logprobs.gather(1, ids[1:, None])[:, 0])
    return torch.cat(parts)


def our_logprobs(llm: LLM, windows: list[list[int]]) -> torch.Tensor:
    values = []
    for output in llm.generate(windows, SamplingParams(max_tokens=0, prompt_logprobs=0)):
        pairs = zip(output.prompt_token_ids, output.prompt_logprobs or [], strict=True)
        values += [scores[token].logprob for token, scores in pairs if scores]
    return torch.tensor(values)


def mean_errors(model: str, tokens: int) -> dict[str, float]:
    windows = prose_windows(model, tokens)
    reference = transformers_logprobs(model, windows, torch.float32)
    results = {"transformers bfloat16": transformers_logprobs(model, windows, torch.bfloat16)}
    for mode in ("eager", "compiled"):
        llm = LLM(model, enforce_eager=mode == "eager", max_model_len=WINDOW)
        results[mode] = our_logprobs(llm, windows)
    return {name: float((values - reference).abs().mean()) for name, values in results.items()}


@torch.inference_mode()
def reference_logprobs(model: str, windows: Tensor) -> list[Tensor]:
    """Of a quantized checkpoint, transformers gets the values that it holds."""
    settings = EngineConfig(model=model, enforce_eager=True, max_model_len=WINDOW)
    network = transformers_model(plan_model(settings), settings, torch.float32)
    return [
        network(ids[None, :-1], logits_to_keep=SCORED).logits[0].log_softmax(dim=1)
        for ids in windows
    ]


@torch.inference_mode()
def our_divergence(model: str, windows: Tensor, reference: list[Tensor], **settings: Any) -> float:
    llm = LLM(model, enforce_eager=True, max_model_len=WINDOW, **settings)
    decoder, total = llm._engine.runner.model, 0.0
    for ids, expected in zip(windows.tolist(), reference, strict=True):
        hidden = decoder(*flatten([Chunk(ids[:-1], 0, range(WINDOW // 32), SCORED)]))
        total += mean_divergence(expected, decoder.lm_head(hidden, 0)[0])
    return total / len(windows)

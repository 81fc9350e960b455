"""Texts that every Python carries, or that a model writes, as windows of token ids."""

import argparse
import inspect
from itertools import islice, product
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

from corelm import LLM, SamplingParams

WINDOW = 512
PROSE = ["objects", "execmodel", "exceptions", "types", "naming", "compound"]
QUESTIONS = ["Explain {} to a child.", "Write a story about {}.", "List facts about {}."]
QUESTIONS += ["Write an email that praises {}.", "What do people get wrong about {}?"]
SUBJECTS = ["volcanoes", "chess", "bread", "trains", "sleep", "taxes", "bees", "jazz", "glass"]
SUBJECTS += ["maps", "vaccines", "tides"]


def prose_windows(model: str, tokens: int) -> list[list[int]]:
    names = ["objects", "execmodel", "exceptions", "types"]
    text = " ".join(" ".join(topics[name] for name in names).split())
    ids = AutoTokenizer.from_pretrained(model).encode(text)[:tokens]
    return [ids[start : start + WINDOW] for start in range(0, len(ids), WINDOW)]


def chat_ids(model: str, tokenizer: Any, count: int) -> list[int]:
    prompts = [
        tokenizer.apply_chat_template(
            [{"role": "user", "content": question.format(subject)}], add_generation_prompt=True
        )["input_ids"]
        for subject, question in islice(product(SUBJECTS, QUESTIONS), count // 110)
    ]
    params = SamplingParams(max_tokens=112, temperature=0.7, top_k=20, seed=0)
    results = LLM(model, enforce_eager=True, max_model_len=WINDOW).generate(prompts, params)
    return [token for r in results for token in r.prompt_token_ids + r.outputs[0].token_ids]


def mixed_windows(model: str, each: int) -> Tensor:
    tokenizer, count = AutoTokenizer.from_pretrained(model), each * WINDOW
    prose = " ".join(" ".join(topics[name] for name in PROSE).split())
    parts = [tokenizer.encode(text) for text in (prose, inspect.getsource(argparse)[9000:])]
    parts.append(chat_ids(model, tokenizer, count))
    return torch.tensor([ids[:count] for ids in parts]).view(-1, WINDOW)

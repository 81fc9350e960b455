"""Text for `corelm quantize`: what the model writes itself, or a user's file."""

import math
import random
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from tqdm import tqdm

from corelm.configs.engine import BLOCK_SIZE, EngineConfig
from corelm.configs.errors import StartError, first_line
from corelm.configs.machine import MIB
from corelm.configs.sampling import SamplingParams
from corelm.model.load import memory
from corelm.model.load.plan import ModelPlan
from corelm.server.engine.engine import Engine
from corelm.server.text.jinja import apply_template
from corelm.server.text.tokenizer import Tokenizer

TEXT_TOKENS = 256
HELD_OUT_SHARE = 9  # one text in so many measures the result, and the others calibrate
MOST_HELD_OUT = 8
MOST_FILE_BYTES = 256 * MIB
# Many kinds of text, so that rounding favours none. A random word of the vocabulary fills the gap.
REQUESTS = (
    "Write a Python module about {}.",
    "Give me a detailed technical explanation of {}.",
    "Make up a maths problem about {}, and solve it step by step.",
    "Write a short story that begins with {}.",
    "Describe {} as JSON, then as a Markdown table.",
    "Write a program in C++ or JavaScript that deals with {}.",
    "I need some advice about {}.",
    "Write about {} in Chinese, Spanish and German.",
)
OPENINGS = ("{}", "import {}", "The {}", "# {}", "class {}", "In {}", "def {}", '"{}')


def sample_texts(
    settings: EngineConfig, plan: ModelPlan, tokenizer: Tokenizer, tokens: int
) -> list[list[int]]:
    """Half are replies in the model's chat template, if it has one, and the rest free text."""
    if not plan.has_head:
        raise StartError("this checkpoint has no head, so it cannot write text: give --text FILE")
    length = min(TEXT_TOKENS, plan.config.rope.max_positions)
    engine = Engine(_sampling_settings(settings, plan, length))
    rng, texts = random.Random(settings.seed), {}
    for index in range(_text_count(tokens, length)):
        prompt = _prompt(tokenizer, rng, index)[: length // 2]
        params = SamplingParams(top_k=100, max_tokens=length - len(prompt), ignore_eos=True)
        engine.add(request := engine.validator.request([prompt], params))
        texts[request] = list(prompt)
    total = sum(length - len(prompt) for prompt in texts.values())
    with tqdm(total=total, desc="Sampling text", unit="token", mininterval=2) as progress:
        while not engine.is_idle:
            for event in engine.step():
                if event.error:
                    raise StartError(str(event.error))
                texts[event.request] += event.token_ids
                progress.update(len(event.token_ids))
    return list(texts.values())


def read_texts(path: Path, plan: ModelPlan, tokenizer: Tokenizer, tokens: int) -> list[list[int]]:
    """Pieces from all over the file, or all of it if it is short."""
    try:
        if path.stat().st_size > MOST_FILE_BYTES:
            raise StartError(f"--text is at most {MOST_FILE_BYTES // MIB} MiB: cut {path} down")
        text = path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartError(f"cannot read {path} as UTF-8 text: {first_line(error)}") from error
    length = min(TEXT_TOKENS, plan.config.rope.max_positions)
    count, start = _text_count(tokens, length), tokenizer.encode("")
    step, span = length - len(start), 12 * length  # a span of characters has enough tokens
    if len(text) > count * span:
        pieces = [text[at : at + span] for at in range(0, len(text), len(text) // count)]
        rows = [tokenizer.encode(piece, add_special_tokens=False)[:step] for piece in pieces]
    else:
        ids = tokenizer.encode(text, add_special_tokens=False)
        rows = [ids[at : at + step] for at in range(0, len(ids) - step + 1, step)]
    if len(rows := [row for row in rows if row]) < (least := min(count, HELD_OUT_SHARE)):
        raise StartError(f"{path} is too short: give at least {least * length} tokens")
    kept = min(count, len(rows))
    texts = [start + rows[index * len(rows) // kept] for index in range(kept)]
    return random.Random(0).sample(texts, kept)  # the first few choose the widths


def split_texts(texts: list[list[int]]) -> tuple[list[list[int]], list[list[int]]]:
    """For calibration, and held out."""
    held = range(0, len(texts), HELD_OUT_SHARE)[:MOST_HELD_OUT]
    return [text for i, text in enumerate(texts) if i not in held], [texts[i] for i in held]


def _text_count(tokens: int, length: int) -> int:
    """So many that those not held out have `tokens`."""
    count = tokens / length
    return max(2, round(count + min(MOST_HELD_OUT, count / (HELD_OUT_SHARE - 1))))


def _sampling_settings(settings: EngineConfig, plan: ModelPlan, length: int) -> EngineConfig:
    """Five bits and a small KV cache need less memory than the unquantized weights alone."""
    model = plan.declare()
    block, state = memory.cache_bytes(model, torch.int8)
    each = block * math.ceil(length / BLOCK_SIZE) + 2 * state
    sequences = max(4, min(64, memory.count_parameters(*model.layers) * 2 // 3 // each))
    return replace(
        settings,
        quantization="int5",
        kv_cache_dtype="int8",
        generation_config="vllm",
        max_model_len=length,
        max_num_seqs=sequences,
        enable_prefix_caching=False,
        prefix_cache_dir=None,
    )


def _prompt(tokenizer: Tokenizer, rng: random.Random, index: int) -> list[int]:
    words = (
        tokenizer.decode([rng.randrange(tokenizer.backend.get_vocab_size())]) for _ in range(99)
    )
    word = next((word.strip() for word in words if word.strip().isalpha()), "it")
    if index % 2 == 0 and tokenizer.chat_template:
        message = {"role": "user", "content": REQUESTS[index // 2 % len(REQUESTS)].format(word)}
        with suppress(Exception):  # a template is a program, and may refuse this conversation
            text = apply_template(tokenizer.spec, None, [message], add_generation_prompt=True)
            return tokenizer.encode(text, add_special_tokens=False)
    return tokenizer.encode(OPENINGS[index // 2 % len(OPENINGS)].format(word))

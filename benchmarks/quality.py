#!/usr/bin/env python3
"""Mean KL from transformers in float32: our settings, llama.cpp's files and OpenVINO's.

A third of the text is prose from the Python language reference, a third is code from Python's
library, and a third is chat whose replies the exact model writes. As in llama-perplexity, it is cut
into windows of 512 tokens, and the second half of each is scored. Prints a JSON line a setting.
"""

import argparse
import inspect
import json
import re
import subprocess
import tempfile
from itertools import islice, product
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from corelm import LLM, SamplingParams
from corelm.model.check.reference import mean_divergence
from corelm.model.run.batch import Chunk, flatten

WINDOW, SCORED = 512, 255
PROSE = ["objects", "execmodel", "exceptions", "types", "naming", "compound"]
QUESTIONS = ["Explain {} to a child.", "Write a story about {}.", "List facts about {}."]
QUESTIONS += ["Write an email that praises {}.", "What do people get wrong about {}?"]
SUBJECTS = ["volcanoes", "chess", "bread", "trains", "sleep", "taxes", "bees", "jazz", "glass"]
SUBJECTS += ["maps", "vaccines", "tides"]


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


@torch.inference_mode()
def reference_logprobs(model: str, windows: Tensor) -> list[Tensor]:
    network: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return [
        network(ids[None, :-1], logits_to_keep=SCORED).logits[0].log_softmax(dim=1)
        for ids in windows
    ]


@torch.inference_mode()
def our_divergence(model: str, windows: Tensor, reference: list[Tensor], **settings: Any) -> float:
    llm = LLM(model, enforce_eager=True, max_model_len=WINDOW, **settings)
    decoder, total = llm._engine.runner.decoder, 0.0
    for ids, expected in zip(windows.tolist(), reference, strict=True):
        hidden = decoder(*flatten([Chunk(ids[:-1], 0, range(WINDOW // 32), SCORED)]))
        total += mean_divergence(expected, decoder.lm_head(hidden, 0)[0])
    return total / len(windows)


def write_base(path: Path, windows: Tensor, reference: list[Tensor]) -> None:
    """llama-perplexity's --kl-divergence-base: each row is its top 16 nats, in 16 bits."""
    vocab_size, step = reference[0].shape[1], 16 / 65535
    with path.open("wb") as file:
        file.write(b"_logits_" + np.array([WINDOW, vocab_size, len(windows)], np.int32).tobytes())
        file.write(windows.int().numpy().tobytes())
        for row in (row for rows in reference for row in rows):
            least = float(row.max()) - 16
            levels = ((row - least) / step).round().clamp(min=0).numpy().astype(np.uint16)
            file.write(np.array([step, least], np.float32).tobytes() + levels.tobytes())
            file.write(bytes(2 * (vocab_size % 2)))


def llama_divergence(program: str, gguf: Path, base: Path) -> float:
    command = [program, "-m", str(gguf), "-c", str(WINDOW), "-t", str(torch.get_num_threads())]
    command += ["--kl-divergence", "--kl-divergence-base", str(base)]
    log = subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)
    return float(re.findall(r"Mean +KLD: +([\d.]+)", log)[0])


def openvino_divergence(folder: Path, windows: Tensor, reference: list[Tensor]) -> float:
    import openvino  # only those who measure this peer install it

    request = openvino.compile_model(folder / "openvino_model.xml", "CPU").create_infer_request()
    places, total = np.arange(WINDOW - 1)[None], 0.0
    inputs = {"position_ids": places, "attention_mask": np.ones_like(places)}
    inputs["beam_idx"] = np.zeros(1, np.int32)
    for ids, expected in zip(windows.numpy(), reference, strict=True):
        request.reset_state()
        logits = request.infer(inputs | {"input_ids": ids[None, :-1]})["logits"][0, -SCORED:]
        total += mean_divergence(expected, torch.tensor(logits))
    return total / len(windows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("peers", nargs="*", type=Path, help="GGUF files, or OpenVINO's folders")
    parser.add_argument("--llama-perplexity", default="llama-perplexity", metavar="PROGRAM")
    parser.add_argument("--windows", type=int, default=11, help="of each kind of text; up to 11")
    args = parser.parse_args()
    windows = mixed_windows(args.model, args.windows)
    reference = reference_logprobs(args.model, windows)

    def report(name: str, divergence: float) -> None:
        line = {"server": name, "kl": round(divergence, 6), "tokens": len(windows) * SCORED}
        print(json.dumps(line), flush=True)

    report("corelm", our_divergence(args.model, windows, reference))
    for bits in ("int8", "int4"):
        settings = {"quantization": bits, "kv_cache_dtype": "int8"}
        report(f"corelm {bits}", our_divergence(args.model, windows, reference, **settings))
    with tempfile.NamedTemporaryFile() as base:
        write_base(Path(base.name), windows, reference)
        for peer in args.peers:
            if peer.is_dir():
                report(peer.name, openvino_divergence(peer, windows, reference))
            else:
                report(peer.stem, llama_divergence(args.llama_perplexity, peer, Path(base.name)))


if __name__ == "__main__":
    main()

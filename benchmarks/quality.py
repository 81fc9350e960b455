"""Mean KL from transformers in float32: our settings, llama.cpp's files and OpenVINO's.

A third of the text is prose from the Python language reference, a third is code from Python's
library, and a third is chat whose replies the exact model writes. As in llama-perplexity, it is cut
into windows of 512 tokens, and the second half of each is scored. Prints a JSON line a setting.
Run it as `python -m benchmarks.quality MODEL`.
"""

import argparse
import json
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from corelm.model.check.against_transformers import mean_divergence
from tests.oracle import SCORED, our_divergence, reference_logprobs
from tests.texts import WINDOW, mixed_windows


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
    about = "GGUF files, OpenVINO's folders, or folders from `corelm quantize`"
    parser.add_argument("files", nargs="*", type=Path, help=about)
    about = "our settings that need no file, by comma; default: %(default)s"
    parser.add_argument("--instant", default="none,int8,int5,int4", help=about)
    parser.add_argument("--llama-perplexity", default="llama-perplexity", metavar="PROGRAM")
    parser.add_argument("--windows", type=int, default=11, help="of each kind of text; up to 11")
    about = "compare corelm and llama.cpp on each GGUF file, against that file's own values"
    parser.add_argument("--own-values", action="store_true", help=about)
    args = parser.parse_args()
    windows = mixed_windows(args.model, args.windows)

    def report(name: str, divergence: float) -> None:
        line = {"server": name, "kl": round(divergence, 6), "tokens": len(windows) * SCORED}
        print(json.dumps(line), flush=True)

    if args.own_values:
        for path in args.files:
            reference = reference_logprobs(str(path), windows)
            report(f"corelm {path.stem}", our_divergence(str(path), windows, reference))
            with tempfile.NamedTemporaryFile() as base:
                write_base(Path(base.name), windows, reference)
                divergence = llama_divergence(args.llama_perplexity, path, Path(base.name))
            report(f"llama.cpp {path.stem}", divergence)
        return
    reference = reference_logprobs(args.model, windows)
    for bits in filter(None, args.instant.split(",")):
        settings = {} if bits == "none" else {"quantization": bits, "kv_cache_dtype": "int8"}
        name = f"corelm {bits}".removesuffix(" none")
        report(name, our_divergence(args.model, windows, reference, **settings))
    with tempfile.NamedTemporaryFile() as base:
        write_base(Path(base.name), windows, reference)
        for path in args.files:
            if path.is_file():
                divergence = llama_divergence(args.llama_perplexity, path, Path(base.name))
            elif (path / "openvino_model.xml").exists():
                divergence = openvino_divergence(path, windows, reference)
            else:
                divergence = our_divergence(str(path), windows, reference, kv_cache_dtype="int8")
            report(path.name.removesuffix(".gguf"), divergence)


if __name__ == "__main__":
    main()

"""`corelm quantize`."""

import gc
import logging
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path

from corelm.configs.engine import EngineConfig
from corelm.configs.errors import StartError
from corelm.configs.flag_values import size
from corelm.configs.machine import MIB, Machine
from corelm.configs.quantization import QUANTIZATIONS
from corelm.server.cli.flags import Parser, engine_config, parse_flags

ENGINE_FLAGS = ("revision", "download_dir", "dtype", "isa", "threads", "seed")
SETTINGS = ("int4", "int5")
DEFAULT_TOKENS, LEAST_TOKENS, MOST_TOKENS = 28672, 1024, 1 << 20


def main(argv: Sequence[str]) -> None:
    flags = parse_flags(_parser(), argv)
    if not (flags.model_tag or flags.model):
        raise StartError("name the model to quantize, as in: corelm quantize MODEL -o FOLDER")
    if not LEAST_TOKENS <= flags.tokens <= MOST_TOKENS:
        raise StartError(f"--tokens must be from {LEAST_TOKENS} to {MOST_TOKENS}")
    if flags.save_text and (flags.save_text.exists() or not flags.save_text.parent.is_dir()):
        raise StartError("--save-text must name a new file, in a folder that exists")
    settings = replace(engine_config(flags), enforce_eager=True, cache_dir="none")
    folder = flags.output

    import torch

    from corelm.model.load.plan import plan_model
    from corelm.model.quantize.convert import quantize_checkpoint, require_memory
    from corelm.model.quantize.divergence import measure_divergence
    from corelm.model.quantize.writer import new_checkpoint
    from corelm.model.sources import find_source
    from corelm.ops.runtime.memory import release_freed_memory
    from corelm.server.engine import calibration_text
    from corelm.server.text.pretrained import load_pretrained
    from corelm.server.text.tokenizer import load_tokenizer

    logging.getLogger("corelm").setLevel(logging.WARNING)  # the rest is about serving
    torch.set_num_threads(settings.threads or Machine().threads())
    if find_source(settings).quantization:
        raise StartError(f"{settings.model} is quantized already: start from the original")
    plan = plan_model(replace(settings, max_model_len=1))  # the texts will size the cache
    require_memory(plan, flags.tokens)
    tokenizer = load_tokenizer(plan, settings)
    with new_checkpoint(folder) as writer:
        if flags.text is None:
            texts = calibration_text.sample_texts(settings, plan, tokenizer, flags.tokens)
            gc.collect()  # the engine that sampled them
            release_freed_memory()
        else:
            texts = calibration_text.read_texts(flags.text, plan, tokenizer, flags.tokens)
        calibration, held_out = calibration_text.split_texts(texts)
        bits = QUANTIZATIONS[flags.quantization].bits
        quantize_checkpoint(plan, bits, calibration, held_out, writer)
        if tokenizer.folder.is_file():  # it has no files of its own to copy
            load_pretrained(tokenizer.folder).save_pretrained(writer.folder)
        writer.finish(plan.source, bits)
        divergence = measure_divergence(plan, writer.folder, held_out)
    if flags.save_text:
        flags.save_text.write_text("\n".join(map(tokenizer.decode, calibration)), "utf-8")
    print(f"Wrote {folder}: {writer.total_bytes / MIB:.1f} MiB of weights in {flags.quantization}.")
    print(
        f"Mean KL from the unquantized model: {divergence:.3g}, "
        f"on {sum(map(len, held_out))} held-out tokens."
    )


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _parser() -> Parser:
    about = (
        "Write a checkpoint in 4 or 5 bits, rounded to suit sample text. `serve FOLDER` reads it."
    )
    parser = Parser(
        "corelm quantize", "%(prog)s MODEL -o FOLDER [flags]", about, allow_abbrev=False
    )
    add = parser.add_argument
    add("model_tag", nargs="?", metavar="MODEL", help="hub name or folder")
    add("--model", help="the same, as a flag")
    add("--output", "-o", type=_path, required=True, metavar="FOLDER", help="a new or empty one")
    add(
        "--quantization",
        "-q",
        type=str.lower,
        choices=SETTINGS,
        default="int4",
        help="default: int4",
    )
    add(
        "--text",
        type=_path,
        metavar="FILE",
        help="calibrate on this; default: on text that the model writes",
    )
    add(
        "--tokens",
        type=size,
        default=DEFAULT_TOKENS,
        metavar="N",
        help="of calibration text; default: %(default)s",
    )
    add("--save-text", type=_path, metavar="FILE", help="keep the calibration text")
    others = [field.name for field in fields(EngineConfig) if field.name not in ENGINE_FLAGS]
    parser.add_settings("engine", EngineConfig, without=others)
    parser.set_defaults(config=None, compilation_config=None)
    return parser

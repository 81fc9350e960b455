"""The engine's settings. Each field is a flag of `serve` and a keyword of `LLM`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from corelm.configs.compilation import check_compilation_config
from corelm.configs.errors import StartError
from corelm.configs.flag import flag
from corelm.configs.flag_values import length, name_or_none, size
from corelm.configs.quantization import QUANTIZATIONS, check_quantization_name
from corelm.configs.speculation import EXAMPLE, Speculation

BLOCK_SIZE = 32  # tokens in a block of the KV cache; the attention kernel is built for it
MOST_REPLAYED_TOKENS = 64  # in larger steps, Python's share is slight
DTYPES = {"auto": "auto", "bfloat16": "bfloat16", "float32": "float32", "float": "float32"}
HALF = ("half", "float16")  # we have no such kernels, and auto holds float16 weights exactly
DTYPES |= dict.fromkeys(HALF, "auto")
CACHE_DTYPES = ("auto", "bfloat16", "int8")


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    model: str
    served_model_name: Sequence[str] = flag(
        (), "default: the model as typed", nargs="+", metavar="NAME"
    )
    revision: str | None = flag(None, "a hub branch, tag or commit")
    tokenizer: str | None = flag(None, "default: the model's", metavar="NAME")
    download_dir: str | None = flag(None, "default: the Hugging Face cache", metavar="FOLDER")
    cache_dir: str | None = flag(
        None, "for prepared weights, or none; default: ~/.cache/corelm", metavar="FOLDER"
    )
    cache_size: int = flag(32 << 30, "the most bytes in that folder", type=size)
    hf_overrides: Mapping[str, Any] = flag({}, "keys that replace those of config.json")
    generation_config: str = flag(
        "auto", "sampling defaults: auto (the model's), vllm (none) or a folder"
    )
    override_generation_config: Mapping[str, Any] = flag({}, "keys that replace those defaults")
    dtype: str = flag("auto", "auto (keeps the weights exact), bfloat16 or float32")
    quantization: str | None = flag(
        None, f"{', '.join(QUANTIZATIONS)}: made while loading", short="-q", type=name_or_none
    )
    kv_cache_dtype: str = flag("auto", "auto (as --dtype), bfloat16 or int8", type=str.lower)
    speculative_config: Mapping[str, Any] | None = flag(None, f"speculative decoding, as {EXAMPLE}")
    prompt_lookup: bool = flag(True, "guess tokens that the text repeats; default: on")
    pooler_config: Mapping[str, Any] | None = flag(None, "embed with any model; {} will do")
    pooling_model: Sequence[Any] = flag(
        (), "also serve this embedder or reranker", action="extend", nargs="+", metavar="MODEL"
    )
    enforce_eager: bool = flag(False, "run our C++ ops, without torch.compile")
    compilation_config: Mapping[str, Any] = flag(
        {}, 'which ops run in C++, as {"custom_ops": ["none", "+rms_norm"]}', short="-cc"
    )
    isa: str = flag("auto", "the kernels' instruction set, such as avx2, avx512_vnni, amx or neon")
    threads: int | None = flag(None, "default: the physical cores that we may use")
    max_model_len: int | None = flag(None, "default: the model's, or what fits", type=length)
    max_num_seqs: int = flag(128, "the most sequences in a step")
    max_num_batched_tokens: int | None = flag(
        None, "the most tokens in a step; default: 192 a thread, up to 2048", type=size
    )
    kv_cache_memory_bytes: int | None = flag(None, "default: half the free memory", type=size)
    enable_prefix_caching: bool = flag(True, "default: on")
    prefix_cache_dir: str | None = flag(None, "keep cached prefixes on disk too", metavar="FOLDER")
    prefix_cache_size: int = flag(16 << 30, "the most bytes in that folder", type=size)
    seed: int = flag(0, "for requests that bring none")
    max_logprobs: int = flag(20, "-1 for no limit")

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise StartError(
                f"--dtype {self.dtype} is not implemented: use auto, bfloat16 or float32"
            )
        check_quantization_name(self.quantization)
        if self.kv_cache_dtype not in CACHE_DTYPES:
            raise StartError(
                f"--kv-cache-dtype {self.kv_cache_dtype} is not implemented: "
                f"use {', '.join(CACHE_DTYPES)}"
            )
        if self.speculative_config is not None:
            Speculation.of(self.speculative_config)
        if self.prefix_cache_dir and not self.enable_prefix_caching:
            raise StartError("--prefix-cache-dir needs prefix caching: leave one flag out")
        counts = ("threads", "max_model_len", "max_num_seqs", "max_num_batched_tokens")
        for name in (*counts, "kv_cache_memory_bytes", "cache_size", "prefix_cache_size"):
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int) or value < 1):
                raise StartError(f"--{name.replace('_', '-')} must be a whole number, at least 1")
        if self.compilation_config:
            check_compilation_config(self.compilation_config)

    def step_tokens(self, threads: int) -> int:
        """The most tokens in a step. The default keeps activations in the CPU's caches."""
        return self.max_num_batched_tokens or max(min(192 * threads, 2048), self.max_num_seqs + 64)

    @property
    def model_names(self) -> Sequence[str]:
        names = self.served_model_name
        return [names] if isinstance(names, str) else names or [self.model]

    @property
    def is_compiled(self) -> bool:
        mode = str(self.compilation_config.get("mode")).lower()
        is_off = "mode" in self.compilation_config and mode in ("none", "0")
        return not (self.enforce_eager or is_off)

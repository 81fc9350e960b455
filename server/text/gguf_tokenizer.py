"""Makes transformers' tokenizer of the vocabulary in a GGUF file.

transformers' own builders drop normalizers, add tokens that the model lacks, and guess at unknown
pre-tokenizers. So we take only its patterns, and its way from scores to merges.
"""

from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS
from transformers.tokenization_utils_base import generate_merges

from corelm.configs.errors import StartError
from corelm.model.sources.gguf.header import Metadata, read_header
from corelm.model.sources.gguf.vocabulary import TOKENS

PREFIX, TEMPLATE, SPACE = "tokenizer.ggml.", "tokenizer.chat_template", "\u2581"
SCHEME = "metaspace.prepend_scheme"  # where a space is added: first, always or never
NAMED = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# By the name of the pre-tokenizer. These split as GPT-2 does, the latter after parting digits.
AS_GPT2, BY_DIGITS = {"gpt-2", "phi-2", "granite-docling"}, {"smollm", "refact", "starcoder"}
COMPOSING = {"qwen2", "qwen35", "deepseek-r1-qwen"}  # they normalize to NFC
# These start a text with BOS, unless the file says otherwise.
WITH_BOS = {"llama3", "llama-v3", "llama-bpe", "falcon3", "tekken", "pixtral", "lfm2"}
WHOLE_WORDS = WITH_BOS | {"smaug-bpe", "gpt-4o"}  # a word that is a token needs no merges
NOT_IMPLEMENTED = (
    *("remove_extra_whitespaces", "precompiled_charsmap", "dna_auto_tags"),
    *("normalizer.lowercase", "normalizer.strip_accents"),
)
SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
ADDED = (*SPECIAL, TokenType.USER_DEFINED)


def load_gguf_tokenizer(path: Path) -> Any:
    metadata = read_header(path, whole={TOKENS, f"{PREFIX}merges"}).metadata
    own = {key.removeprefix(PREFIX): v for key, v in metadata.items() if key.startswith(PREFIX)}
    for key in NOT_IMPLEMENTED:
        if own.get(key):
            raise _not_implemented(path, PREFIX + key)
    if own.get("model") == "gpt2" and SCHEME not in own:
        backend = _byte_level(path, own)
    elif own.get("model") == "llama" and not own.get("normalizer.nfc"):
        backend = _sentencepiece(own, metadata["general.architecture"])
    elif own.get("model") == "gemma4" and not own.get("normalizer.nfc"):
        backend = _sentencepiece({"add_space_prefix": False} | own, "gemma4")
    else:
        raise _not_implemented(path, f"the tokenizer {own.get('model')!r}")
    ids = {name: own.get(f"{key}_token_id", -1) for name, key in NAMED.items()}
    named = {name: backend.id_to_token(index) for name, index in ids.items() if index >= 0}
    named = {name: token for name, token in named.items() if token is not None}
    starts = own["model"] != "gpt2" or own.get("pre") in WITH_BOS
    first = ["bos_token"] if own.get("add_bos_token", starts) else []
    last = ["eos_token"] if own.get("add_eos_token") else []
    ends = [{"id": name, "ids": [ids[name]], "tokens": [named[name]]} for name in first + last]
    single, pair = [*first, "$A", *last], [*first, "$A", *last, *first, "$B", *last]
    backend.post_processor = TemplateProcessing(single, pair, ends)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=_templates(metadata), **named
    )


def _byte_level(path: Path, own: Metadata) -> Tokenizer:
    name = own.get("pre")
    steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] if name in BY_DIGITS else []
    if pattern := GGUF_PRE_TOKENIZER_SPLITS.get(name):
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated")]
    elif name not in AS_GPT2 | BY_DIGITS:
        raise _not_implemented(path, f"the pre-tokenizer {name!r}")
    backend = Tokenizer(BPE(_vocabulary(own), _merges(own), ignore_merges=name in WHOLE_WORDS))
    if own.get("normalizer.nfc", name in COMPOSING):
        backend.normalizer = normalizers.NFC()
    adds_space = own.get("add_space_prefix", False)
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=adds_space, use_regex=not pattern)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, to_bytes])
    backend.decoder = decoders.ByteLevel()
    _add_tokens(backend, own)
    return backend


def _sentencepiece(own: Metadata, architecture: str) -> Tokenizer:
    is_gemma, is_phi = architecture == "gemma3", architecture == "phi3"
    own["tokens"] = [SPACE * len(t) if not t.strip(" ") else t for t in own["tokens"]]
    vocabulary = _vocabulary(own)
    if own["model"] == "gemma4":
        merges = _merges(own)
    else:  # Gemma 3's scores do not follow the order of its merges. Its ids do.
        scores = {t: -i if is_gemma else own["scores"][i] for t, i in vocabulary.items()}
        merges = generate_merges(vocabulary, scores)
    unknown = own["tokens"][own.get("unknown_token_id", 0)]
    model = BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    scheme = own.get(SCHEME, "always" if is_phi else "first")  # always: after special tokens too
    backend, adds_space = Tokenizer(model), own.get("add_space_prefix", True) and scheme != "never"
    steps: list[Any] = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(
        [*steps, decoders.Strip(" ", 1, 0)] if adds_space else steps
    )
    prepend = [normalizers.Prepend(SPACE)] if adds_space and scheme == "always" else []
    backend.normalizer = normalizers.Sequence([*prepend, normalizers.Replace(" ", SPACE)])
    if adds_space and scheme != "always":
        # One step would add no space to a text that starts with one.
        first = pre_tokenizers.Metaspace(" ", "first", split=False)
        respell = pre_tokenizers.Metaspace(SPACE, "never", split=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([first, respell])
    _add_tokens(backend, own, strips=is_phi)
    return backend


def _merges(own: Metadata) -> list[Any]:
    return [tuple(merge.split(" ")) for merge in own.get("merges", ())]


def _vocabulary(own: Metadata) -> dict[str, int]:
    """Without the fillers that the converter appends, to match the rows of the embedding."""
    tokens, types = own["tokens"], own.get("token_type", ())
    end = len(tokens)
    while end and tokens[end - 1].startswith("[PAD") and tokens[end - 1][4:-1].isdigit():
        end -= 1
    if types and len(types) != len(tokens):
        raise ValueError("its tokens and their types differ in number")
    return {token: index for index, token in enumerate(tokens[:end])}


def _add_tokens(backend: Tokenizer, own: Metadata, strips: bool = False) -> None:
    """With `strips`, they swallow the white space after them, as Phi-3's do."""
    added = []
    for token, kind in zip(own["tokens"], own.get("token_type", ()), strict=False):
        if kind in ADDED and backend.token_to_id(token) is not None:
            rstrip = strips and token not in ("<unk>", "<s>", "<|endoftext|>")
            added.append(
                AddedToken(token, special=kind in SPECIAL, normalized=False, rstrip=rstrip)
            )
    backend.add_tokens(added)


def _templates(metadata: Metadata) -> dict[str, str] | str | None:
    prefix = f"{TEMPLATE}."
    named = {key.removeprefix(prefix): v for key, v in metadata.items() if key.startswith(prefix)}
    default = metadata.get(TEMPLATE)
    return (named | {"default": default} if default else named) if named else default


def _not_implemented(path: Path, what: str) -> StartError:
    return StartError(
        f"{path} asks for {what}, which is not implemented: "
        "give --tokenizer, with the name or the folder of the original model"
    )

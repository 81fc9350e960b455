"""Small vocabularies with the splits of the published ones, learnt from text in many scripts."""

import json
from functools import cache

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from corelm.server.cli.check_text import SAMPLES

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LEAD = r"[^\r\n\p{L}\p{N}]?"


def by_words(letters=r"\p{L}", digits=r"\p{N}"):
    return rf"{CONTRACTIONS}|{LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{SPACES}"


SPLITS = {
    "qwen2": by_words(),
    "qwen3_5": by_words(r"\p{L}\p{M}"),
    "llama3": by_words(digits=r"\p{N}{1,3}"),
    "by case": rf"{LEAD}{UPPER}*{LOWER}+{CONTRACTIONS}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTIONS}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}",
    "gpt2": r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
}
TEXTS = [*SAMPLES, "The system, the user and the assistant"] * 2


@cache
def byte_level(split):
    backend = Tokenizer(models.BPE())
    backend.normalizer = normalizers.NFC() if split.startswith("qwen") else None
    words = pre_tokenizers.Split(Regex(SPLITS[split]), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    backend.decoder = decoders.ByteLevel()
    alphabet = as_bytes.alphabet()
    backend.train_from_iterator(
        TEXTS, trainers.BpeTrainer(vocab_size=560, initial_alphabet=alphabet, show_progress=False)
    )
    return backend.to_str()


@cache
def sentence_pieces(has_prefix):
    """A character that it has not learnt falls back to bytes."""
    backend = Tokenizer(models.BPE(byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(
        prepend_scheme="first" if has_prefix else "never", split=False
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * has_prefix)
    backend.train_from_iterator(TEXTS[:7], trainers.BpeTrainer(vocab_size=260, show_progress=False))
    return with_tokens(backend.to_str(), [f"<0x{byte:02X}>" for byte in range(256)])


def with_tokens(vocabulary, tokens):
    parsed = json.loads(vocabulary)
    known = parsed["model"]["vocab"]
    known |= {token: token_id for token_id, token in enumerate(tokens, len(known))}
    return json.dumps(parsed)


def mistral_large():
    """Published with Llama 3's split by mistake. transformers looks for over 100,000 tokens."""
    return with_tokens(byte_level("llama3"), [f"rare{number}" for number in range(100_000)])

from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from corelm import SamplingParams
from corelm.server.text.detokenizer import Detokenizer
from tests.checkpoints import byte_tokenizer

BYTES = byte_tokenizer().backend_tokenizer


def encode(text):
    return BYTES.encode(text, add_special_tokens=False).ids


def pieces(tokens, prompt=(1,), tokenizer=BYTES, **params):
    detokenizer = Detokenizer(tokenizer, prompt, SamplingParams(**params))
    parts = []
    for token in tokens:
        parts.append(detokenizer.add(token))
        if detokenizer.matched_stop:
            break
    return [*parts, detokenizer.flush()]


@given(st.text(st.characters(codec="utf-8")))
def test_text_comes_back_in_whole_characters(text):
    assert "".join(pieces(encode(text), prompt=encode("𠮷🦩"), skip_special_tokens=False)) == text


@given(st.lists(st.integers(0, 299), max_size=30))
def test_any_tokens_give_what_a_whole_decode_gives(tokens):
    assert "".join(pieces(tokens)) == BYTES.decode(tokens)


@given(st.text("ab ", max_size=20), st.lists(st.text("ab ", min_size=1, max_size=4), max_size=3))
def test_nothing_of_a_stop_string_gets_out(text, stops):
    ends = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    assert "".join(pieces(encode(text), stop=stops)) == (text[: min(ends)[1]] if ends else text)


def test_a_prompt_cut_inside_a_character_is_not_repeated():
    assert "".join(pieces(encode("cd"), prompt=encode("ab🦩")[:-1])) == "cd"


def test_sentencepiece_keeps_its_first_space_and_survives_stray_bytes():
    vocab = {"▁a": 0, "▁b": 1, "<0xC3>": 2, "<0xA9>": 3}
    tokenizer = Tokenizer(models.BPE(vocab, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    assert "".join(pieces([1, 2, 3, 0], [0], tokenizer)) == " bé a"
    assert "".join(pieces([2, 3, 3, 1, 0], [0], tokenizer)) == "é\ufffd b a"

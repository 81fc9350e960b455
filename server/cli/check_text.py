"""Compares the way from messages to ids, and from ids to a reply, with transformers' own."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from corelm.configs.errors import RequestError
from corelm.configs.sampling import SamplingParams
from corelm.model.sources.files import read_json
from corelm.server.chat.conversation import Conversation
from corelm.server.chat.template import ChatTemplate
from corelm.server.text.detokenizer import Detokenizer
from corelm.server.text.pretrained import load_pretrained
from corelm.server.text.tokenizer import TOKEN_BREAK

SAMPLES = (
    "'The river's mouth,' she said, lies 1234567 metres SOUTH of McKinley.",
    "def f(x):\n\tif x >= 10:\r\n        return [x**2]  # a/b\n\n",
    "Größe, déjà vu, cafe\u0301, người Việt",
    "Быстрая река течёт на юг.",
    "النَّهْرُ يجري جنوبا",
    "नदी दक्षिण की ओर बहती है।",
    "แม่น้ำไหลไปทางทิศใต้",
    "河水向南流。川は南へ流れる。강은 남쪽으로 흐른다.",
    "👩🏽‍🔬 🇹🇭 ∑ x² ≤ ½",
)


class TextCheck:
    """Each stage yields what differs."""

    def __init__(self, template: ChatTemplate, folder: Path, own_template: str | None) -> None:
        """`folder` is the tokenizer's, and `own_template` that of --chat-template."""
        self._template, self._ours = template, template.tokenizer
        self._theirs: Any
        if folder.is_file():  # transformers renders and decodes, with the vocabulary as we read it
            self._theirs = load_pretrained(folder)
        else:
            self._theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if self._ours.spec.has_mended_split:  # as its warning advises
            self._theirs = AutoTokenizer.from_pretrained(folder, fix_mistral_regex=True)
        if not self._theirs.chat_template and (path := folder / "chat_template.json").exists():
            self._theirs.chat_template = read_json(path).get("chat_template")  # the processor's
        self._theirs.chat_template = own_template or self._theirs.chat_template

    def template(self, texts: Sequence[str], variables: dict[str, Any]) -> Iterator[str]:
        roles = ("system", "user", "assistant", "user")
        for text in texts if self._theirs.chat_template else ():
            turns = [{"role": role, "content": f"{role}: {text}"} for role in roles]
            for messages in (turns[1:2], turns[1:], turns):
                try:
                    ours = self._template.render(
                        Conversation.model_validate({"messages": messages})
                    )
                except RequestError as error:
                    yield str(error)
                    continue
                theirs = self._their_prompt(messages, add_generation_prompt=True, **variables)
                # We reshape a history that the template refuses, or of which it drops a part.
                if all(turn["content"].strip() in theirs for turn in messages):
                    yield from _difference("the prompt", ours.replace(TOKEN_BREAK, ""), theirs)

    def tokenizer(self, texts: Sequence[str]) -> Iterator[str]:
        chat = self._their_prompt([{"role": "user", "content": texts[0]}])
        for text in (*texts, chat):
            theirs = self._theirs.encode(text)
            yield from _difference(f"the ids of {text[:40]!r}", self._ours.encode(text), theirs)
            stream = Detokenizer(self._ours.backend, [], SamplingParams())
            reply = "".join(map(stream.add, theirs)) + stream.flush()
            expected = self._theirs.decode(theirs, skip_special_tokens=True)
            yield from _difference("the text of a reply", reply, expected)

    def stop_tokens(self, ours: frozenset[int], model_folder: Path) -> Iterator[str]:
        if model_folder.is_file():
            theirs = self._theirs.eos_token_id
        elif (model_folder / "generation_config.json").exists():
            theirs = GenerationConfig.from_pretrained(model_folder).eos_token_id
        else:
            config = AutoConfig.from_pretrained(model_folder)
            theirs = GenerationConfig.from_model_config(config).eos_token_id
        for token_id in theirs if isinstance(theirs, list) else [theirs]:
            if token_id is not None and token_id not in ours:
                yield f"transformers stops at token {token_id}, and we do not"
        if not ours:
            yield "no token ends a reply: set eos_token_id in generation_config.json"

    def _their_prompt(self, messages: list[dict[str, str]], **options: Any) -> str:
        with suppress(Exception):  # a template is a program, and may refuse in any way
            return str(self._theirs.apply_chat_template(messages, tokenize=False, **options))
        return ""


def _difference(what: str, ours: Any, theirs: Any) -> Iterator[str]:
    if ours != theirs:
        start = sum(1 for _ in takewhile(bool, map(eq, ours, theirs)))
        shown = slice(start, start + 20)
        yield f"{what}: from place {start}, we have {ours[shown]!r}, transformers {theirs[shown]!r}"

"""Each family against transformers, from messages to ids and from ids to the reply."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import tokenizers
import torch
import transformers

from corelm.server.cli.check_text import SAMPLES
from corelm.server.text.tokenizer import Tokenizer
from tests.checkpoints import edit_json, passes_check
from tests.published.architectures import EVERY_LAYOUT
from tests.published.layouts import LAYOUTS, write_published, write_text_files
from tests.published.vocabularies import mistral_large
from tests.scripts import scripted
from tests.servers import threaded_server, user


def conversations(text):
    system = {"role": "system", "content": "Be brief."}
    return user(text), [system, *user("Hi"), {"role": "assistant", "content": text}, *user(text)]


@pytest.fixture(scope="module", params=EVERY_LAYOUT)
def family(request, tmp_path_factory):
    layout = EVERY_LAYOUT[request.param]
    folder = write_published(tmp_path_factory.mktemp(request.param), layout)
    options = {"fix_mistral_regex": True} if request.param == "mistral3" else {}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
    tokenizer.chat_template = layout.template
    with threaded_server(folder, dtype="float32") as client:
        yield SimpleNamespace(layout=layout, folder=folder, tokenizer=tokenizer, client=client)


def test_messages_give_the_same_ids(family):
    for text in (*SAMPLES, "<table>ordinary, though it is an added token</table>"):
        assert family.client.ok("/tokenize", prompt=text)["tokens"] == family.tokenizer.encode(text)
        for messages in conversations(text):
            expected = family.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
            assert family.client.ok("/tokenize", messages=messages)["tokens"] == expected.input_ids


@torch.inference_mode()
def test_a_greedy_reply_is_the_same(family):
    model_class = getattr(transformers, family.layout.config["architectures"][0])
    model = model_class.from_pretrained(
        family.folder, dtype=torch.float32, experts_implementation="eager"
    )
    ends, tokenizer = model.generation_config.eos_token_id, family.tokenizer
    for messages in (user(SAMPLES[5]), conversations(" ".join(SAMPLES[::-1]))[1]):
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, enable_thinking=False
        ).input_ids
        ids = [*prompt]
        for _ in range(6):
            ids.append(int(model(torch.tensor([ids]), logits_to_keep=1).logits.argmax()))
            if (torch.tensor(ends) == ids[-1]).any():
                break
        body = {"temperature": 0, "max_tokens": 6, "return_token_ids": True}
        body["chat_template_kwargs"] = {"enable_thinking": False}
        [choice] = family.client.chat(messages=messages, **body)["choices"]
        before, after = tokenizer.decode([prompt, ids], skip_special_tokens=True)
        assert choice["token_ids"] == ids[len(prompt) :]
        # A stray byte makes transformers replace its valid neighbours too.
        valid, stray, _ = after.removeprefix(before).partition("\ufffd")
        assert choice["message"]["content"][: len(valid) if stray else None] == valid


def test_a_reply_in_any_script_arrives_whole_and_ends_with_its_turn(family):
    text, tokenizer = " ".join(SAMPLES), family.tokenizer
    ids = tokenizer.encode(text, add_special_tokens=False)
    body = {"messages": user("Hi"), "reasoning_effort": "none", "max_tokens": 900}
    with scripted([*ids, tokenizer.convert_tokens_to_ids(family.layout.turn_end)]):
        choices = [c["choices"][0] for c in family.client.chunks("/v1/chat/completions", **body)]
    reply = "".join(choice["delta"].get("content", "") for choice in choices)
    assert (reply.lstrip(), choices[-1]["finish_reason"]) == (tokenizer.decode(ids), "stop")


def test_a_grammar_works(family):
    schema = {"type": "array", "items": {"enum": ["น้ำ"]}, "minItems": 1, "maxItems": 1}
    reply = family.client.chat(
        structured_outputs={"json": schema},
        reasoning_effort="none",
        temperature=0,
        bad_words=["<think>"],
    )
    assert json.loads(reply["choices"][0]["message"]["content"]) == ["น้ำ"]


def test_corelm_check_passes(family):
    assert passes_check(family.folder, "--dtype", "float32", "--prompt", SAMPLES[0])


@pytest.mark.parametrize("body", [{}, {"structured_outputs": {"regex": "[a-z]*"}}])
def test_a_merge_without_its_stop_token_ends_where_its_template_ends_a_turn(tmp_path, body):
    write_published(tmp_path, LAYOUTS["smollm2"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    edit_json(tmp_path / "tokenizer_config.json", eos_token="<|endoftext|>")
    edit_json(tmp_path / "config.json", eos_token_id=tokenizer.encode("<|endoftext|>")[0])
    with threaded_server(tmp_path) as client, scripted(tokenizer.encode("yes<|im_end|>no")):
        [choice] = client.chat(max_tokens=20, **body)["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == ("yes", "stop")


@pytest.mark.parametrize(
    ("stage", "target", "fault"),
    [
        (
            "template",
            "chat.template.ChatTemplate._escaped",
            lambda _, turn: turn | {"content": "a"},
        ),
        ("tokenizer", "text.pretrained._class_config", lambda _: transformers.Qwen3_5TextConfig()),
        ("stop tokens", "engine.validation.eos_token_ids", lambda *_: ()),
    ],
)
def test_corelm_check_names_the_stage_that_differs(
    tmp_path, monkeypatch, capsys, stage, target, fault
):
    write_published(tmp_path, LAYOUTS["qwen3_5"])
    monkeypatch.setattr(f"corelm.server.{target}", fault)
    if stage == "stop tokens":
        (tmp_path / "generation_config.json").write_text('{"eos_token_id": 7}')
        monkeypatch.setattr("corelm.server.engine.generation_config.eos_token_ids", fault)
    assert not passes_check(tmp_path, "--dtype", "float32")
    report = capsys.readouterr().out
    assert f"The stage that differs: {stage}." in report and report.count("WRONG") == 1


def test_mistrals_split_is_kept_from_another_vocabulary(tmp_path):
    other = replace(LAYOUTS["llama3"], config=LAYOUTS["mistral"].config, vocabulary=mistral_large)
    write_text_files(tmp_path, other)
    expected = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert Tokenizer(tmp_path).encode(SAMPLES[0]) == expected.encode(SAMPLES[0]).ids

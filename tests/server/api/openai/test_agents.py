"""What editors and coding agents send, and the tokens and grammars that once tripped them up."""

import logging

import openai
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers

from corelm import SamplingParams
from corelm.server.text.detokenizer import Detokenizer
from tests.checkpoints import byte_tokenizer, thinking_tokenizer
from tests.servers import threaded_server


def test_a_suffix_asks_for_the_middle(tiny_copy, client, script, requests):
    tokenizer = byte_tokenizer()
    marks = [f"<|fim_{name}|>" for name in ("prefix", "suffix", "middle", "pad")]
    tokenizer.add_tokens(marks)
    tokenizer.save_pretrained(tiny_copy)
    script("b<|fim_pad|>more", tokenizer)
    with threaded_server(tiny_copy) as editor:
        for prompt in ("a", ""):
            [choice] = editor.openai.completions.create(model="", prompt=prompt, suffix="c").choices
            assert (choice.text, choice.finish_reason) == ("b", "stop")
        assert editor.prompt_text(requests[0]) == "<s>{}a{}c{}".format(*marks)
        assert (
            "echo"
            in editor.refusal("/v1/completions", prompt="a", suffix="c", echo=True)["message"]
        )
    assert "<|fim_prefix|>" in client.refusal("/v1/completions", prompt="a", suffix="c")["message"]


def test_responses_serves_the_tools_that_can_work(thinker, think, caplog):
    caplog.set_level(logging.INFO, "corelm")
    think('<tool_call>{"name": "find", "arguments": {}}</tool_call>')
    tools = [
        {"type": "function", "name": "shell"},
        {"type": "namespace", "name": "files", "tools": [{"type": "function", "name": "find"}]},
        {"type": "custom", "name": "apply_patch"},
        {"type": "web_search"},
    ]
    [call] = thinker.ok("/v1/responses", input="Hi", tools=tools)["output"]
    assert (call["name"], call["namespace"]) == ("find", "files")
    assert "['custom', 'web_search']" in caplog.text
    twice = [tools[1], tools[1] | {"name": "web"}]
    assert "'find'" in thinker.refusal("/v1/responses", input="Hi", tools=twice)["message"]


def test_the_bytes_of_a_split_character_join_up(client, script):
    script("a🦉")
    [choice] = client.chat(logprobs=True)["choices"]
    joined = bytes(byte for entry in choice["logprobs"]["content"][:-1] for byte in entry["bytes"])
    assert joined.decode() == choice["message"]["content"] == "a🦉"


@pytest.mark.parametrize("ending", ["🦉", "漢字", "é🦉é"])
def test_a_space_survives_a_prompt_that_ends_in_byte_tokens(ending):
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁a": 256}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = (
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(left=1),
    )
    tokenizer.decoder = decoders.Sequence([*steps])
    assert Detokenizer(tokenizer, [256, *ending.encode()], SamplingParams()).add(256) == " a"


def test_a_choice_that_the_tokenizer_would_spell_otherwise(tiny_copy):
    tokenizer = thinking_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    tokenizer.save_pretrained(tiny_copy)
    with threaded_server(tiny_copy) as client:
        for text in ("\u09b9\u09df", "a <think> b"):
            reply = client.complete(
                prompt="a", max_tokens=30, structured_outputs={"choice": [text]}
            )
            assert reply["choices"][0]["text"] == text


def test_a_choice_of_thousands(client):
    choices = [f"item {number}" for number in range(5000)]
    assert (
        client.complete(prompt="a", structured_outputs={"choice": choices})["choices"][0]["text"]
        in choices
    )


@pytest.mark.long
def test_a_deep_recursion_runs_to_its_end(tiny, script):
    with threaded_server(tiny, hf_overrides={"max_position_embeddings": 4096}) as client:
        script(text := "a" * 2100 + "b")
        rule = {"grammar": 'start: rest\nrest: "a" rest | "a"? "b" | "a"'}
        reply = client.complete(prompt="a", max_tokens=2200, structured_outputs=rule)
        assert reply["choices"][0]["text"] == text


def test_a_model_is_retrieved_and_an_unknown_route_explained(client):
    assert client.openai.models.retrieve("alias").id == "alias"
    with pytest.raises(openai.NotFoundError, match="use 'tiny'"):
        client.openai.models.retrieve("some/other")
    assert "/openapi.json" in client.refusal("/v1/chat", 404)["message"]


def test_an_empty_suffix_is_the_end_of_a_file(tiny_copy, client, script, requests):
    tokenizer, marks = byte_tokenizer(), ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    tokenizer.add_tokens([*marks, "<|file_sep|>"])
    tokenizer.save_pretrained(tiny_copy)
    script("b<|file_sep|>the next file", tokenizer)
    with threaded_server(tiny_copy) as editor:
        formed = "{}a{}{}".format(*marks)
        for prompt in ("a", formed):
            [choice] = editor.complete(prompt=prompt, suffix="")["choices"]
            assert (choice["text"], choice["finish_reason"]) == ("b", "stop")
            assert editor.prompt_text(requests[-1]) == f"<s>{formed}"
    client.complete(prompt="a", suffix="")
    assert client.prompt_text(requests[-1]) == "<s>a"

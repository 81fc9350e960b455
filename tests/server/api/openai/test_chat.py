import pytest
from transformers import AutoTokenizer

from tests.servers import threaded_server, user

PATH = "/v1/chat/completions"


def test_chunks_have_openais_shape(client, script):
    script("🦩𠮷鱻 and more")
    body = {"messages": user("Hi"), "max_tokens": 12}
    *chunks, last = client.chunks(PATH, stream_options={"include_usage": True}, **body)
    choices = [chunk["choices"][0] for chunk in chunks]
    assert choices[0]["delta"] == {"role": "assistant", "content": ""}
    assert [choice["delta"]["content"] for choice in choices[1:]] == list("🦩𠮷鱻 ")
    assert [choice["finish_reason"] for choice in choices] == [None] * 4 + ["length"]
    whole = client.chat(**body)
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert whole["choices"][0]["message"]["content"] == "🦩𠮷鱻 "


def test_logprobs_through_the_sdk(client):
    reply = client.openai.chat.completions.create(
        model="tiny",
        messages=user("Hi"),
        max_tokens=9,
        max_completion_tokens=3,
        temperature=0,
        logprobs=True,
        top_logprobs=2,
    )
    entries = reply.choices[0].logprobs.content
    assert [len(entry.top_logprobs) for entry in entries] == [2, 2, 2]
    assert all(entry.logprob == entry.top_logprobs[0].logprob for entry in entries)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"messages": user("{{7*7}}")}, "<s>[user]{{7*7}}</s>[assistant]"),
        (
            {"messages": user([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}])},
            "<s>[user]a\nb</s>[assistant]",
        ),
        ({"chat_template_kwargs": {"mood": ":)"}}, "<s>[user]Hi</s>[assistant]:)"),
        ({"add_generation_prompt": False}, "<s>[user]Hi</s>"),
        ({"continue_final_message": True}, "<s>[user]Hi"),
        ({"messages": [{"role": "assistant", "content": None}]}, "<s>[assistant]</s>[assistant]"),
    ],
)
def test_the_prompt(client, requests, body, expected):
    client.chat(max_tokens=1, **body)
    assert client.prompt_text(requests[0]) == expected


def test_qwen3s_template_and_defaults(tiny_qwen3, requests):
    messages = [{"role": "system", "content": "Be brief."}, *user("Hi é")]
    with threaded_server(tiny_qwen3) as client:
        kwargs = {"enable_thinking": False}
        client.chat(messages=messages, max_tokens=2, temperature=1, chat_template_kwargs=kwargs)
    expected = AutoTokenizer.from_pretrained(tiny_qwen3).apply_chat_template(
        messages, add_generation_prompt=True, **kwargs
    )
    [request] = requests
    assert request.prompts == [expected["input_ids"]]
    assert (request.params.temperature, request.params.top_k, request.params.top_p) == (1, 20, 0.95)
    assert client.worker.engine.validator.eos_token_ids == {151645, 151643}


def test_a_template_cannot_run_code(tiny):
    chat = {"chat_template": "{{ messages.__class__.__mro__[1].__subclasses__() }}"}
    with threaded_server(tiny, chat=chat) as client:
        assert "unsafe" in client.refusal(PATH, messages=user("Hi"))["message"]


def test_a_model_without_a_template(tiny_copy):
    (tiny_copy / "chat_template.jinja").unlink()
    with threaded_server(tiny_copy) as client:
        assert "no chat template" in client.refusal(PATH, messages=user("Hi"))["message"]

import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

PATH = "/v1/responses"
TOOLS = [{"type": "function", "name": "clock", "parameters": {"type": "object"}, "strict": False}]
CALL = '<tool_call>\n{"name": "clock", "arguments": {"zone": 1}}\n</tool_call>'


class Verdict(pydantic.BaseModel):
    fine: bool


def test_reasoning_text_and_calls_whole_and_streamed(thinker, think):
    think(f"<think>Hm.</think>Wait.\n{CALL}\n{CALL}")
    options = {"model": "tiny", "input": "Hi", "tools": TOOLS}
    with thinker.openai.responses.stream(**options) as stream:
        events = list(stream)
        streamed = stream.get_final_response()
    for response in (streamed, thinker.openai.responses.create(**options)):
        reasoning, _, *calls = response.output
        assert (reasoning.content[0].text, response.output_text) == ("Hm.", "Wait.")
        assert [(call.name, call.arguments) for call in calls] == [("clock", '{"zone": 1}')] * 2
        assert response.status == "completed"
        assert response.usage.output_tokens_details.reasoning_tokens == 4
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == "Wait."


def test_every_frame_fits_the_sdks_types(thinker, think):
    think(f"<think>a</think>b\n{CALL}")
    body = {"input": "Hi", "tools": TOOLS}
    Response.model_validate(thinker.ok(PATH, **body))
    frames = thinker.post(PATH, json=body | {"stream": True}).text.strip().split("\n\n")
    types = pydantic.TypeAdapter(ResponseStreamEvent)
    for name, data in (frame.split("\n") for frame in frames):
        assert name == f"event: {types.validate_json(data.removeprefix('data: ')).type}"
    assert name == "event: response.completed"


def test_output_goes_back_in_as_history(thinker, think, requests):
    think(f"<think>Hm.</think>Wait.\n{CALL}")
    create, question = thinker.openai.responses.create, {"role": "user", "content": "Hi"}
    output = create(model="tiny", input=[question], tools=TOOLS).output
    result = {"type": "function_call_output", "call_id": output[-1].call_id, "output": "9"}
    create(model="tiny", instructions="Be brief.", input=[question, *output, result], tools=TOOLS)
    assert thinker.prompt_text(requests[1]) == (
        "(clock)[system]Be brief.[user]Hi[assistant]<think>Hm.</think>Wait."
        '<tool_call>{"name": "clock", "arguments": {"zone": 1}}</tool_call>[tool]9[assistant]'
    )


def test_text_format(thinker):
    response = thinker.openai.responses.parse(
        model="tiny", input="Hi", text_format=Verdict, reasoning={"effort": "none"}
    )
    assert isinstance(response.output_parsed, Verdict)


def test_cut_short(thinker, think):
    think("Many words")
    response = thinker.openai.responses.create(model="tiny", input="Hi", max_output_tokens=4)
    assert (response.status, response.output_text) == ("incomplete", "Many")
    assert response.incomplete_details.reason == "max_output_tokens"


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"n": 2}, "n is not"),
        ({"input": []}, "input: "),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"background": True}, "background"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "nothing is stored"),
        ({"temperature": "hot"}, "temperature"),
    ],
)
def test_refusals(thinker, body, named):
    assert named in thinker.refusal(PATH, **{"input": "Hi"} | body)["message"]

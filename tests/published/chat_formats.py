"""Families' templates and marks over one small Qwen3, and how their models write a reply."""

from dataclasses import dataclass
from functools import partial

from tests.published import templates
from tests.published.layouts import CHATML, LAYOUTS, TAGS, Layout
from tests.published.vocabularies import byte_level, sentence_pieces


@dataclass
class ChatFormat:
    layout: Layout
    call: str  # of `weather`, for Oslo and 2 days
    flags: tuple[str | None, str]  # vLLM's names for its reasoning parser and its call parser
    thought: str = ""  # "Hmm", and all up to the answer or the call
    answer: str = ""  # what comes before one
    call_end: str = ""  # the token after a call, if it is not the one after an answer
    two_calls: str = ""  # the same call twice, if that is not just its text twice


def ending(token, **others):
    """As in a file that names one stop token. The template has to give any other."""
    return {"eos": token, "turn_end": token} | others


layout = partial(
    Layout, LAYOUTS["qwen3"].config, "PreTrainedTokenizerFast", partial(byte_level, "llama3")
)
ARGUMENTS = '{"city": "Oslo", "days": 2}'
JSON_CALL = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
HERMES_CALL = f"<tool_call>\n{JSON_CALL}\n</tool_call>"
XML_CALL = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
XML_CALL += "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
PYTHON_CALL = 'weather(city="Oslo", days=2)'
ROLES = "<|end_of_text|> <|start_of_role|> <|end_of_role|>"
OLMO3 = CHATML | {"eos": "<|endoftext|>"}
OLMO3["marks"] = "<functions> </functions> <function_calls> </function_calls>"
olmo3 = partial(
    ChatFormat,
    call=f"<function_calls>{PYTHON_CALL}</function_calls>",
    two_calls=f"<function_calls>{PYTHON_CALL}\n{PYTHON_CALL}</function_calls>",
)
LFM_TOKENS = "<|startoftext|> <|im_start|> <|im_end|> " + " ".join(
    f"<|tool_{part}_{side}|>" for part in ("list", "call", "response") for side in ("start", "end")
)
LFM = ending("<|im_end|>", special=LFM_TOKENS, bos="<|startoftext|>")
lfm2 = partial(
    ChatFormat,
    call=f"<|tool_call_start|>[{PYTHON_CALL}]<|tool_call_end|>",
    two_calls=f"<|tool_call_start|>[{PYTHON_CALL}, {PYTHON_CALL}]<|tool_call_end|>",
)
MISTRAL_TOKENS = LAYOUTS["mistral"].special + " [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [ARGS]"
MINISTRAL = ending("</s>", special=f"{MISTRAL_TOKENS} [THINK] [/THINK]", bos="<s>")
MISTRAL_CALL = f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}"
GEMMA_TOKENS = '<eos> <bos> <unk> <|think|> <|"|> ' + " ".join(
    f"<|{name}> <{name}|>" for name in ("turn", "channel", "tool", "tool_call", "tool_response")
)
HARMONY_TOKENS = "<|return|> <|call|> <|start|> <|end|> <|channel|> <|message|> <|constrain|>"
FORMATS = {
    "granite3.1": ChatFormat(
        layout(templates.GRANITE3_1, f"{ROLES} <|tool_call|>", **ending("<|end_of_text|>")),
        f"<|tool_call|>[{JSON_CALL}]",
        (None, "granite"),
        two_calls=f"<|tool_call|>[{JSON_CALL}, {JSON_CALL}]",
    ),
    "granite4": ChatFormat(
        layout(templates.GRANITE4, ROLES, marks=TAGS, **ending("<|end_of_text|>")),
        HERMES_CALL,
        (None, "granite4"),
        two_calls=f"{HERMES_CALL}\n{HERMES_CALL}",
    ),
    "olmo2": ChatFormat(
        layout(templates.OLMO2, "<|endoftext|>", **ending("<|endoftext|>", bos="<|endoftext|>")),
        HERMES_CALL,
        (None, "hermes"),
        two_calls=f"{HERMES_CALL}\n{HERMES_CALL}",
    ),
    "olmo3": olmo3(layout(templates.OLMO3, **OLMO3), flags=(None, "olmo3")),
    "olmo3 think": olmo3(
        layout(templates.OLMO3_THINK, **OLMO3),
        flags=("olmo3", "olmo3"),
        thought="Hmm\n</think>\n\n",
    ),
    "lfm2": lfm2(layout(templates.LFM2, **LFM), flags=(None, "lfm2")),
    "lfm2.5": lfm2(
        layout(templates.LFM2_5, marks="<think> </think>", **LFM),
        flags=("qwen3", "lfm2"),
        thought="<think>Hmm</think>",
    ),
    "lfm3": ChatFormat(
        layout(templates.LFM3, marks=TAGS, **LFM),
        XML_CALL,
        ("qwen3", "qwen3_coder"),
        "Hmm</think>",
        two_calls=f"{XML_CALL}\n\n{XML_CALL}",
    ),
    "ministral3": ChatFormat(
        layout(templates.MINISTRAL3, **MINISTRAL), MISTRAL_CALL, (None, "mistral")
    ),
    "ministral3 reasoning": ChatFormat(
        layout(templates.MINISTRAL3_REASONING, **MINISTRAL),
        MISTRAL_CALL,
        ("mistral", "mistral"),
        "[THINK]Hmm[/THINK]",
    ),
    "gemma4": ChatFormat(
        Layout(
            LAYOUTS["qwen3"].config,
            "GemmaTokenizer",
            partial(sentence_pieces, False),
            templates.GEMMA4,
            f"<pad> <mask> {GEMMA_TOKENS}",
            eos="<eos>",
            turn_end="<turn|>",
            bos="<bos>",
        ),
        '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>',
        ("gemma4", "gemma4"),
        "<|channel>thought\nHmm\n<channel|>",
        call_end="<|tool_response>",
    ),
    "gpt-oss": ChatFormat(
        layout(templates.GPT_OSS, HARMONY_TOKENS, **ending("<|return|>")),
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}",
        ("openai_gptoss", "openai"),
        "<|channel|>analysis<|message|>Hmm<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
        "<|call|>",
    ),
}

"""Chat templates that follow the rules of each family's published one: its marks, what it refuses,
and what it leaves out."""

CHATML_TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"


def refuse(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('refused') }}}}{{% endif %}}"


def opening(text):
    return f"{{% if add_generation_prompt %}}{text}{{% endif %}}"


SYSTEM_APART = (
    "{% set has_system = messages[0].role == 'system' %}"
    "{% set system = messages[0].content if has_system else '' %}"
    "{% set others = messages[1:] if has_system else messages %}"
)
LISTED_TOOLS = "{% for tool in tools or [] %}\n{{ tool | tojson }}{% endfor %}"
JSON_CALL = (
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
)
XML_CALL = (
    "<function={{ call.function.name }}>\n"
    "{% for key, value in call.function.arguments | items %}"
    "<parameter={{ key }}>\n{{ value | string }}\n</parameter>\n{% endfor %}</function>"
)


def qwen(call, thought="", rules="", start=""):
    return (
        rules + SYSTEM_APART + "{% if system or tools %}<|im_start|>system\n{{ system }}"
        f"{LISTED_TOOLS}<|im_end|>\n{{% endif %}}"
        "{% for m in others %}{% if m.role == 'tool' %}<|im_start|>user\n"
        "<tool_response>\n{{ m.content }}\n</tool_response><|im_end|>\n"
        "{% elif m.role == 'assistant' %}<|im_start|>assistant\n" + thought + "{{ m.content }}"
        "{% for call in m.tool_calls %}<tool_call>\n" + call + "\n</tool_call>{% endfor %}"
        "<|im_end|>\n{% else %}" + CHATML_TURN + "{% endif %}{% endfor %}"
    ) + opening("<|im_start|>assistant\n" + start)


LAST_THOUGHT = "{% if loop.last %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
NO_THOUGHT = "{% if enable_thinking is false %}<think>\n\n</think>\n\n"
QWEN2 = qwen(JSON_CALL)
QWEN3 = qwen(JSON_CALL, LAST_THOUGHT, start=NO_THOUGHT + "{% endif %}")
QWEN3_5 = qwen(
    XML_CALL,
    LAST_THOUGHT,
    refuse("'user' not in messages | map(attribute='role')")
    + refuse("'system' in messages[1:] | map(attribute='role')"),
    NO_THOUGHT + "{% else %}<think>\n{% endif %}",
)
# One call in a turn, without its text. Tools go into the first turn after the system's.
LLAMA3 = (
    "{{ bos_token }}" + SYSTEM_APART + refuse("tools and not others") + "<|start_header_id|>system"
    "<|end_header_id|>\n\n{{ system | trim }}<|eot_id|>{% for m in others %}<|start_header_id|>"
    "{{ 'ipython' if m.role == 'tool' else m.role }}<|end_header_id|>\n\n"
    "{% if loop.first %}" + LISTED_TOOLS + "{% endif %}"
    "{% if 'tool_calls' in m %}"
    + refuse("m.tool_calls | length > 1")
    + "{% set call = m.tool_calls[0] %}"
    + JSON_CALL.replace('"arguments"', '"parameters"')
    + "{% elif m.role == 'tool' %}{{ m.content | tojson }}{% else %}{{ m.content | trim }}"
    "{% endif %}<|eot_id|>{% endfor %}"
) + opening("<|start_header_id|>assistant<|end_header_id|>\n\n")
GEMMA3 = (
    "{{ bos_token }}"
    + SYSTEM_APART
    + "{% for m in others %}"
    + refuse("(m.role == 'user') != loop.index is odd")
    + "<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    "{{ system + '\\n\\n' if system and loop.first }}{{ m.content | trim }}<end_of_turn>\n"
    "{% endfor %}"
) + opening("<start_of_turn>model\n")
# The system's text shows only if the user speaks last. Calls hide their turn's text.
MISTRAL = (
    "{{ bos_token }}" + SYSTEM_APART + "{% set users = others | selectattr('role', '==', 'user') "
    "| list %}{% for m in others if m.role != 'tool' and not m.tool_calls %}"
    + refuse("(m.role == 'user') != loop.index is odd")
    + "{% endfor %}{% for m in others %}{% if m.role == 'user' %}"
    "{% if tools and m == users[-1] %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]"
    "{% endif %}[INST]{{ system + '\\n\\n' if system and loop.last }}{{ m.content }}[/INST]"
    "{% elif m.tool_calls %}[TOOL_CALLS][{% for call in m.tool_calls %}"
    + refuse("call.id | length != 9")
    + JSON_CALL
    + "{% endfor %}]{{ eos_token }}{% elif m.role == 'assistant' %}{{ m.content }}{{ eos_token }}"
    "{% elif m.role == 'tool' %}"
    + refuse("m.tool_call_id | length != 9")
    + "[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]{% else %}"
    + refuse("true")
    + "{% endif %}{% endfor %}"
)
# Only these three roles show, and the system's only if it is not empty.
PHI3 = (
    "{% for m in messages if m.role in ('user', 'assistant') or m.role == 'system' and m.content %}"
    "{{ '<|' + m.role + '|>' }}\n{{ m.content }}<|end|>\n{% endfor %}"
) + opening("<|assistant|>\n")
PHI4_MINI = (
    "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}"
    "{% if m.role == 'system' and m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}<|end|>"
    "{% endfor %}"
) + opening("<|assistant|>")
SMOLLM2 = (
    "{% for m in messages %}" + CHATML_TURN + "{% endfor %}" + opening("<|im_start|>assistant\n")
)
# A later system message is dropped, and so are calls. Tools are printed as Python's values.
SMOLLM3 = (
    SYSTEM_APART + "<|im_start|>system\n{{ system.replace('/no_think', '') }}"
    "{% for tool in tools or [] %}{{ tool | string }}<tool_call></tool_call>{% endfor %}"
    "<|im_end|>\n{% for m in others if m.role != 'system' %}"
    "<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}\n{{ m.content }}<|im_end|>\n"
    "{% endfor %}"
) + opening("<|im_start|>assistant\n" + NO_THOUGHT + "{% endif %}")
GRANITE = (
    "{% if thinking %}<|start_of_role|>system<|end_of_role|>Use <think></think>.<|end_of_text|>\n"
    "{% endif %}{% if tools %}<|start_of_role|>available_tools<|end_of_role|>Use <|tool_call|>."
    "{{ tools | tojson(indent=4) }}<|end_of_text|>\n{% endif %}{% for m in messages %}"
    "<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}<|end_of_text|>\n{% endfor %}"
) + opening("<|start_of_role|>assistant<|end_of_role|>")

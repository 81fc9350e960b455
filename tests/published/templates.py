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
GRANITE3_1 = GRANITE.partition("{% endif %}")[2]  # it cannot think
GRANITE4 = (
    SYSTEM_APART
    + "<|start_of_role|>system<|end_of_role|>{{ system }}"
    + LISTED_TOOLS
    + "<|end_of_text|>\n{% for m in others %}<|start_of_role|>{% if m.role == 'tool' %}"
    "user<|end_of_role|>\n<tool_response>\n{{ m.content }}\n</tool_response>"
    "{% else %}{{ m.role }}<|end_of_role|>{{ m.content }}{% endif %}"
    "{% for call in m.tool_calls %}<tool_call>\n" + JSON_CALL + "\n</tool_call>{% endfor %}"
    "<|end_of_text|>\n{% endfor %}"
) + opening("<|start_of_role|>assistant<|end_of_role|>")
# Its roles are plain text.
OLMO2 = (
    "{{ bos_token }}{% for m in messages if m.role in ('system', 'user', 'assistant') %}"
    "{{ '<|' + m.role + '|>' }}\n{{ m.content }}{{ eos_token if m.role == 'assistant' }}\n"
    "{% endfor %}"
) + opening("<|assistant|>\n")


def olmo3(functions, calls, results, start=""):
    """Each system message lists the functions. Without one, a default does."""
    return (
        "{% if 'system' not in messages | map(attribute='role') %}{% set m = {} %}"
        f"<|im_start|>system\nYou are Olmo.<functions>{functions}</functions><|im_end|>\n"
        "{% endif %}{% for m in messages if m.role in ('system', 'user', 'assistant', "
        f"{results}) %}}"
        f"<|im_start|>{{{{ 'environment' if m.role in [{results}] else m.role }}}}\n"
        "{{ m.content }}{% if m.role == 'system' %}"
        f"<functions>{functions}</functions>{{% endif %}}{calls}<|im_end|>\n{{% endfor %}}"
    ) + opening("<|im_start|>assistant\n" + start)


def python_calls(between):
    return (
        "{% for call in m.tool_calls %}{{ call.function.name }}("
        "{% for key, value in call.function.arguments.items() %}{{ key }}={{ value | tojson }}"
        "{{ ', ' if not loop.last }}{% endfor %}){{ " + repr(between) + " if not loop.last }}"
        "{% endfor %}"
    )


OLMO3 = olmo3(
    "{{ tools | tojson if tools }}",
    "{% if m.tool_calls %}<function_calls>" + python_calls("\n") + "</function_calls>{% endif %}",
    "'environment', 'tool'",
)
# It knows tools and calls only as fields of its own, and never writes the end of a thought.
OLMO3_THINK = olmo3(
    "{{ m.functions }}",
    "{% if m.function_calls %}<function_calls>{{ m.function_calls }}</function_calls>{% endif %}",
    "'environment'",
    "<think>",
)
ROUND = (
    "{% set round = namespace(start=0) %}{% for m in others %}{% if m.role == 'user' %}"
    "{% set round.start = loop.index %}{% endif %}{% endfor %}"
)


def lfm(tools, turn, start=""):
    return (
        "{{ bos_token }}" + SYSTEM_APART + ROUND + "{% if system or tools %}<|im_start|>system\n"
        f"{{{{ system }}}}{{% if tools %}}{tools}{{% endif %}}<|im_end|>\n{{% endif %}}"
        f"{{% for m in others %}}<|im_start|>{{{{ m.role }}}}\n{turn}<|im_end|>\n{{% endfor %}}"
    ) + opening("<|im_start|>assistant\n" + start)


LFM_THOUGHT = (
    "{% if m.thinking and loop.index > round.start %}<think>{{ m.thinking }}</think>{% endif %}"
)
# It drops calls, and so never writes their marks.
LFM2 = lfm(
    "List of tools: <|tool_list_start|>{{ tools | tojson }}<|tool_list_end|>",
    "{{ '<|tool_response_start|>' + m.content + '<|tool_response_end|>' if m.role == 'tool' "
    "else m.content }}",
)
LFM2_5 = lfm(
    "List of tools: [{{ tools | map('tojson') | join(', ') }}]",
    LFM_THOUGHT
    + "{{ m.content }}{% if m.tool_calls %}<|tool_call_start|>["
    + python_calls(", ")
    + "]<|tool_call_end|>{% endif %}",
)
LFM3 = lfm(
    "<tools>" + LISTED_TOOLS + "</tools>",
    LFM_THOUGHT
    + "{{ m.content }}{% for call in m.tool_calls %}<tool_call>\n"
    + XML_CALL
    + "\n</tool_call>{% endfor %}",
    "<think>{{ '</think>' if enable_thinking is false }}",
)


def ministral3(default_system):
    """It refuses an empty reply, and has no field for a thought."""
    return (
        "{{ bos_token }}"
        + SYSTEM_APART
        + f"[SYSTEM_PROMPT]{{{{ system or '{default_system}' }}}}[/SYSTEM_PROMPT]"
        "{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}"
        "{% for m in others if m.role != 'tool' and not m.tool_calls %}"
        + refuse("(m.role == 'user') != loop.index is odd")
        + "{% endfor %}{% for m in others %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
        "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]{% else %}"
        + refuse("m.role != 'assistant' or not (m.content or m.tool_calls)")
        + "{{ m.content }}{% for call in m.tool_calls %}[TOOL_CALLS]{{ call.function.name }}[ARGS]"
        "{{ call.function.arguments | tojson }}{% endfor %}{{ eos_token }}{% endif %}{% endfor %}"
    )


MINISTRAL3 = ministral3("You are Ministral.")
MINISTRAL3_REASONING = ministral3("Write [THINK]a draft[/THINK] first.")
# Results stand in the turn of their calls, before its text. With such a text, no turn is opened.
# A reply is cut at a thought, and the thought before a call shows until the user speaks.
GEMMA4 = (
    "{% macro value(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for key, item in v | dictsort %}{{ key }}:{{ value(item) }}{{ ',' if not loop.last }}"
    "{% endfor %}}{% elif v is sequence %}[{% for item in v %}{{ value(item) }}"
    "{{ ',' if not loop.last }}{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    "{{ bos_token }}" + SYSTEM_APART + ROUND + "{% if system or tools or enable_thinking %}"
    "<|turn>system\n{{ '<|think|>\\n' if enable_thinking }}{{ system | trim }}"
    "{% for tool in tools or [] %}<|tool>declaration:{{ value(tool.function) }}<tool|>{% endfor %}"
    "<turn|>\n{% endif %}{% set last = namespace(role='', calls=[]) %}"
    "{% for m in others %}{% if m.role != 'tool' %}{% set is_model = m.role == 'assistant' %}"
    "{% if not is_model or last.role != m.role %}<|turn>{{ 'model' if is_model else m.role }}\n"
    "{% endif %}{% set last.role = m.role %}{% set last.calls = m.tool_calls %}"
    "{% if m.reasoning_content and m.tool_calls and loop.index > round.start %}"
    "<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}"
    "{% for call in m.tool_calls %}<|tool_call>call:{{ call.function.name }}"
    "{{ value(call.function.arguments) }}<tool_call|>{% endfor %}"
    "{% set scan = namespace(is_on=m.tool_calls) %}{% for result in others[loop.index:] %}"
    "{% set scan.is_on = scan.is_on and result.role == 'tool' %}{% if scan.is_on %}"
    "{% set calls = m.tool_calls | selectattr('id', '==', result.tool_call_id) | list %}"
    "<|tool_response>response:{{ calls[0].function.name }}{{ value({'value': result.content}) }}"
    "<tool_response|>{% endif %}{% endfor %}"
    "{{ (m.content.split('<channel|>')[-1].split('<|channel>')[0] if is_model else m.content) "
    "| trim }}{{ '<turn|>\\n' if m.content or not m.tool_calls }}{% endif %}{% endfor %}"
) + opening(
    "{% if not last.calls %}<|turn>model\n"
    "{{ '<|channel>thought\\n<channel|>' if not enable_thinking }}"
    "{% elif enable_thinking %}<|channel>thought\n{% endif %}"
)
# Only a turn's first call shows. Its text counts as its thought, which an answer then hides.
GPT_OSS = (
    "{% set has_system = messages[0].role in ('system', 'developer') %}"
    "{% set others = messages[1:] if has_system else messages %}"
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort or 'medium' }}<|end|>"
    "{% if has_system or tools %}<|start|>developer<|message|>"
    "{{ messages[0].content if has_system }}{% for tool in tools or [] %}"
    "{{ '// ' + tool.function.description }}\ntype {{ tool.function.name }}"
    "{% for own in ((tool.function.parameters or {}).properties or {}).values() %}"
    "{{ ' // default: ' + own.default if own.enum and own.default is defined }}{% endfor %}"
    "{% endfor %}<|end|>{% endif %}{% set last = namespace(name='') %}{% for m in others %}"
    "{% if m.tool_calls %}"
    + refuse("m.content and m.thinking")
    + "{% set answers = others[loop.index:] | selectattr('role', '==', 'assistant') "
    "| rejectattr('tool_calls') | list %}{% if (m.content or m.thinking) and not answers %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>"
    "{% endif %}{% set last.name = m.tool_calls[0].function.name %}"
    "<|start|>assistant to=functions.{{ last.name }}<|channel|>commentary json<|message|>"
    "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>{% elif m.role == 'assistant' %}"
    + refuse("'<|channel|>final<|message|>' in m.content")
    + "{% set last.name = '' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>"
    "{% elif m.role == 'tool' %}"
    + refuse("not last.name")
    + "<|start|>functions.{{ last.name }} to=assistant<|channel|>commentary<|message|>"
    "{{ m.content | tojson }}<|end|>{% elif m.role == 'user' %}"
    "<|start|>user<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
) + opening("<|start|>assistant")

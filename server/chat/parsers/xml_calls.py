"""Tool calls written as <function=NAME><parameter=KEY>VALUE</parameter>...</function>."""

import re

from corelm.configs.errors import RequestError
from corelm.server.chat.parsers.base import OutputParser
from corelm.server.chat.parsers.xml_values import (
    VALUE_ENDS,
    as_json,
    is_text,
    options_of,
    value_rule,
)
from corelm.server.schema import Json
from corelm.server.text.grammar import Grammar, literal

FUNCTION = re.compile(r"\s*<function=([^>]+)>")
PARAMETER = re.compile(r"<\s*parameter\s*=\s*([^>]*)>")
LOOSE_END = re.compile(r"<\s*(/\s*parameter\s*>|parameter\s*=)$")
JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"')
ROOT_KEYS = {"type", "properties", "required", "additionalProperties"}


class XmlCalls(OutputParser):
    open, close = "<tool_call>", "</tool_call>"
    other_opens = ("<function=",)
    lists_arguments = True

    @classmethod
    def recognizes(cls, template: str) -> bool:
        return cls.open in template and "<function=" in template

    @classmethod
    def call_rule(cls, grammar: Grammar, function: Json) -> str:
        root = function.get("parameters") or {}
        own, *others = options_of(root, root)
        listed, required = own.get("properties", {}), own.get("required", [])
        if not (isinstance(listed, dict) and isinstance(required, list)):
            raise RequestError("a schema's properties are an object, and required a list", "tools")
        needed = dict.fromkeys(map(str, required), True)
        unmet = [name for name in [function["name"], *listed, *needed] if ">" in name]
        if unmet := unmet + ["anyOf"] * len(others) + sorted(own.keys() - ROOT_KEYS):
            raise RequestError(
                f"{unmet[0][:50]!r} cannot be enforced in this model's calls, which are XML: "
                "give the function a plain list of properties",
                "tools",
            )
        parts = [literal(f"<function={function['name']}>\n")]
        for name, schema in (listed | {n: True for n in needed if n not in listed}).items():
            head, value = literal(f"<parameter={name}>\n"), value_rule(grammar, schema, root)
            parts.append(f'({head} {value} "\\n"){"" if name in needed else "?"}')
        return " ".join([*parts, literal("</function>")])

    def _call_head(self) -> None:
        if self._held[-1] == ">" and (head := FUNCTION.fullmatch(self._held)):
            self._begin_call(head[1])
            self._emit("arguments", "{")
            schemas = {function["name"]: function.get("parameters") for function in self._functions}
            self._root: Json = schemas.get(head[1]) or {}
            self._held, self._state, self._comma = "", self._between_values, ""
        elif self._held.endswith(self.close):
            self._whole_call()
            self._state = self._after_mark(self._content)

    def _between_values(self) -> None:
        if self._held[-1] != ">":
            return
        tag, self._held = self._held, ""
        if parameter := PARAMETER.search(tag):
            listed = options_of(self._root, self._root)[0].get("properties")
            schema = listed.get(parameter[1]) if isinstance(listed, dict) else None
            self._options = options_of(schema, self._root)
            self._is_text = all(map(is_text, self._options))
            opening = '"' * self._is_text
            self._emit("arguments", f"{self._comma}{literal(parameter[1])}: {opening}")
            self._state, self._comma = self._value_start, ", "
        elif tag.endswith(("</function>", self.close)):
            self._emit("arguments", "}")
            self._held, self.is_in_call = self.close * tag.endswith(self.close), False
            self._move_to(self._call_tail)

    def _value_start(self) -> None:
        self._held = self._held.removeprefix("\n")
        self._move_to(self._text if self._is_text else self._typed_value)

    def _text(self) -> None:
        """Streams the value. One newline before its end belongs to the mark."""
        while not any(
            end.startswith(_squeezed(self._held.removeprefix("\n"))) for end in VALUE_ENDS
        ):
            self._emit("arguments", literal(self._held[0])[1:-1])
            self._held = self._held[1:]
        if _squeezed(self._held.removeprefix("\n")) in VALUE_ENDS:
            self._emit("arguments", '"')
            self._move_to(self._between_values)

    def _typed_value(self) -> None:
        loose = LOOSE_END.search(self._held[-32:])
        for end in [loose[0]] if loose else filter(self._held.endswith, VALUE_ENDS):
            text = self._held.removesuffix(end)
            is_in_string = '"' in JSON_STRING.sub("", text.rpartition("\n")[2])
            if not is_in_string or any(map(is_text, self._options)):
                self._emit("arguments", as_json(text.removesuffix("\n"), self._options))
                self._held = end
                self._move_to(self._between_values)


def _squeezed(text: str) -> str:
    """Models sometimes put spaces in a tag."""
    return text.replace(" ", "") if text.startswith("<") else text

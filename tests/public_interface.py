"""Lists the product's public interface, one fact on each line, by looking at it as a user would.

public_interface.txt is the record. To add to it, run
`python -m tests.public_interface >> tests/public_interface.txt`, which prints the facts it lacks.
"""

import argparse
import dataclasses
import inspect
import json
import os
import pkgutil
import re
import tempfile
import tomllib
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from prometheus_client.parser import text_string_to_metric_families

import corelm
from corelm.configs.api import ApiConfig
from corelm.configs.chat import ChatConfig
from corelm.configs.engine import EngineConfig
from tests.checkpoints import eager, thinking_tokenizer, write_tiny
from tests.scripts import scripted
from tests.servers import threaded_server, user

RECORD = Path(__file__).with_suffix(".txt")
SCRIPTS = tomllib.loads(Path("pyproject.toml").read_text())["project"]["scripts"]
SCORED = {"return_token_ids": True, "prompt_logprobs": 0}
TOOL = {"name": "f", "parameters": {"properties": {}}}
REPLY = '<think>a</think>b\n<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
# Between them, these draw out every field of a reply.
BODIES = {
    "/v1/completions": {"prompt": "a", "logprobs": 1, "max_tokens": 2} | SCORED,
    "/v1/chat/completions": {"messages": user("a"), "logprobs": True, "top_logprobs": 1}
    | {"tools": [{"function": TOOL}]}
    | SCORED,
    "/v1/responses": {"input": "a", "tools": [{"type": "function"} | TOOL]},
    "/tokenize": {"prompt": "a"},
    "/detokenize": {"tokens": [1]},
}
# Their keys are data, not field names.
MAPPINGS = ("top_logprobs", "prompt_logprobs")


def recorded():
    return set(RECORD.read_text().splitlines())


def defaults_of(settings_class):
    return {
        field.name: field.default_factory() if callable(field.default_factory) else field.default
        for field in dataclasses.fields(settings_class)
    }


def shown(default):
    is_required = default in (dataclasses.MISSING, inspect.Parameter.empty)
    return "required" if is_required else f"default {json.dumps(default)}"


def parser_of(*words):
    """The parser that refuses an unknown flag, which by then knows every flag there is."""
    seen = []

    def parse_args(parser, argv, real=argparse.ArgumentParser.parse_args):
        seen.append(parser)
        return real(parser, argv)

    main = pkgutil.resolve_name(SCRIPTS["corelm"])
    with (
        patch.object(argparse.ArgumentParser, "parse_args", parse_args),
        patch.object(inspect.getmodule(main), "_prepare_process"),
        patch.dict(os.environ, clear=True),
        patch("signal.signal"),
        suppress(SystemExit),
    ):
        main([*words, "--no-such-flag"])
    return seen[-1]


def command_facts():
    yield from (f"script {name}" for name in SCRIPTS)
    settings = defaults_of(EngineConfig) | defaults_of(ApiConfig) | defaults_of(ChatConfig)
    [commands] = [action.choices for action in parser_of()._actions if action.choices]
    for command in ["", *commands]:
        for action in parser_of(*command.split())._actions:
            takes = {0: "no value", None: "a value"}.get(action.nargs, f"values {action.nargs}")
            default = action.default
            if default is None and command != "chat":
                default = settings.get(action.dest)
            for name in action.option_strings or [action.metavar]:
                flag = f"flag {f'corelm {command}'.strip()} {name}"
                yield f"{flag}: {takes}"
                if default not in (None, argparse.SUPPRESS, dataclasses.MISSING):
                    yield f"{flag}: {shown(default)}"
                yield from (f"{flag}: choice {choice}" for choice in action.choices or ())


def variable_facts():
    """The variables that the source names in a string of their own."""
    package = Path(corelm.__file__).parent
    for folder in ("configs", "model", "ops", "server"):
        for path in (package / folder).rglob("*.py"):
            names = re.findall(r'"((?:VLLM|HF|OMP|OPENAI|CORELM)_[A-Z_]+)"', path.read_text())
            yield from (f"variable {name}" for name in names)


def python_facts(folder):
    for name in corelm.__all__:
        yield f"name corelm.{name}"
    for name, default in defaults_of(EngineConfig).items():
        yield f"keyword LLM {name}: {shown(default)}"
    for function in (corelm.LLM.__init__, corelm.RequestError.__init__):
        yield from signature_facts(function)
    for name, function in inspect.getmembers(corelm.LLM, inspect.isfunction):
        if not name.startswith("_"):
            yield from signature_facts(function)
    [result] = eager(folder).generate("a", corelm.SamplingParams(logprobs=0, max_tokens=1))
    [logprob] = result.outputs[0].logprobs[0].values()
    results = map(type, (result, result.outputs[0], logprob))
    for kind in (corelm.SamplingParams, corelm.StructuredOutputsParams, *results):
        for name, default in defaults_of(kind).items():
            yield f"field {kind.__name__}.{name}: {shown(default)}"
        for name, _ in inspect.getmembers(kind, lambda member: isinstance(member, property)):
            yield f"property {kind.__name__}.{name}"


def signature_facts(function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        where = parameter.kind.description
        where += f" {place}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
        name = f"{function.__qualname__} {parameter.name}"
        yield f"parameter {name}: {where}, {shown(parameter.default)}"


def schema_facts(schema, path, definitions):
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    if "type" in schema:
        yield f"{path}: {schema['type']}"
    for value in [schema["const"]] if "const" in schema else schema.get("enum", ()):
        yield f"{path}: value {value}"
    for option in schema.get("anyOf", ()):
        yield from schema_facts(option, path, definitions)
    if "items" in schema:
        yield from schema_facts(schema["items"], f"{path}[]", definitions)
    for name, field in schema.get("properties", {}).items():
        if name not in schema.get("required", ()):
            yield f"{path}.{name}: {shown(field.get('default'))}"
        yield from schema_facts(field, f"{path}.{name}", definitions)


def reply_facts(value, path):
    if isinstance(value, list):
        for item in value:
            yield from reply_facts(item, f"{path}[]")
    elif isinstance(value, dict):
        is_mapping = path.removesuffix("[]").endswith(MAPPINGS) and "logprob" not in value
        for name, item in value.items():
            inner = f"{path}.{'*' if is_mapping else name}"
            yield f"{inner}: {item}" if name in ("object", "type") and not is_mapping else inner
            yield from reply_facts(item, inner)


def http_facts(client):
    document = client.get("/openapi.json").json()
    for path in ("/", "/openapi.json", *document["paths"]):
        for method in ("GET", "HEAD", "POST"):
            response = client.request(method, path, json=BODIES.get(path))
            if response.status_code != 200:
                continue
            kind = response.headers.get("content-type", "empty").partition(";")[0]
            yield f"route {method} {path}: {kind}"
            if kind == "application/json" and path != "/openapi.json":
                yield from reply_facts(response.json(), f"reply {path} ")
    for path, body in BODIES.items():
        content = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]
        definitions = document["components"]["schemas"]
        yield from schema_facts(content["schema"], f"request {path} ", definitions)
        streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
        for line in client.post(path, json=streamed).text.splitlines():
            if line.startswith("data: {"):
                yield from reply_facts(json.loads(line.removeprefix("data: ")), f"stream {path} ")
    yield from reply_facts(client.post("/v1/completions", json={}).json(), "reply error ")
    for family in text_string_to_metric_families(client.get("/metrics").text):
        for sample in family.samples:
            yield f"metric {sample.name}: {family.type}, labels {' '.join(sorted(sample.labels))}"
            if reason := sample.labels.get("finished_reason"):
                yield f"metric {sample.name}: finished_reason {reason}"


def facts(folder):
    tokenizer = thinking_tokenizer()
    tokenizer.save_pretrained(write_tiny(folder))
    found = {*command_facts(), *variable_facts(), *python_facts(folder)}
    tokens = [*tokenizer.encode(REPLY, add_special_tokens=False), tokenizer.eos_token_id]
    with scripted(tokens), threaded_server(folder) as client:
        return found | {*http_facts(client)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        for fact in sorted(facts(Path(temporary)) - recorded()):
            print(fact)

"""`corelm chat`."""

import json
import os
import re
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from http.client import HTTPException
from typing import Any

from corelm.configs.errors import StartError
from corelm.server.cli.flags import Parser

# A model's output must not be able to drive the terminal.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
HELP = "Ctrl-C stops a reply, /new starts over, and /bye or Ctrl-D leaves."


def main(argv: Sequence[str]) -> None:
    about = f"Talk to a running server. {HELP}"
    parser = Parser(prog="corelm chat", description=about)
    add = parser.add_argument
    add("--url", default="http://127.0.0.1:8000/v1", help="default: %(default)s")
    add("--api-key", default=os.environ.get("VLLM_API_KEY") or os.environ.get("OPENAI_API_KEY"))
    add("--model-name", help="default: the one that is served")
    add("--system-prompt")
    add("--temperature", type=float)
    add("--top-p", type=float)
    add("--max-tokens", type=int)
    add("--no-thinking", action="store_true")
    add("--show-reasoning", action="store_true", help="in full, not as a count")
    add("--quick", "-q", metavar="MESSAGE", help="ask this, print the reply and leave")
    flags = parser.parse_args(argv)
    if not flags.url.startswith(("http://", "https://")):
        parser.error("--url must start with http:// or https://")
    chat = Chat(flags)
    if flags.quick:
        return chat.ask(flags.quick)
    if sys.stdin.isatty():
        import readline  # noqa: F401  gives input() its line editing
    while True:
        try:
            line = input("> ")
            command = line.strip().lower()
            if command in ("/bye", "/exit", "/quit"):
                return None
            if command in ("/new", "/clear"):
                chat = Chat(flags)
            elif re.fullmatch(r"/(\w*|\?)", command):
                print(HELP)
            elif command:
                chat.ask(line)
        except EOFError:
            return print()
        except StartError as error:
            print(f"error: {error}", file=sys.stderr)


class Chat:
    def __init__(self, flags: Any) -> None:
        self.flags = flags
        system = flags.system_prompt
        self.messages = [{"role": "system", "content": system}] if system else []

    def ask(self, text: str) -> None:
        question = {"role": "user", "content": text}
        answer, tokens, first_token, ending, was_thinking = "", 0, 0.0, "", False
        try:
            for chunk in self._chunks([*self.messages, question]):
                first_token = first_token or time.monotonic()
                tokens = chunk["usage"]["completion_tokens"]
                for choice in chunk["choices"]:
                    delta = choice["delta"]
                    reasoning, content = delta.get("reasoning", ""), delta.get("content", "")
                    if reasoning and self.flags.show_reasoning:
                        _aside(_printable(reasoning))
                    elif reasoning and sys.stderr.isatty():
                        _aside(f"\rthinking: {tokens} tokens")
                    if content and was_thinking:
                        _aside("\n")
                    was_thinking = not content and (was_thinking or bool(reasoning))
                    print(_printable(content), end="", flush=True)
                    answer += content
                    ending = ", cut off" if choice["finish_reason"] == "length" else ""
        except KeyboardInterrupt:
            ending = ", stopped"
        print(flush=True)
        speed = max(0, tokens - 1) / (time.monotonic() - first_token)
        _aside(f"[{tokens} tokens, {speed:.1f} tokens/s{ending}]\n")
        self.messages += [question, {"role": "assistant", "content": answer}]

    def _chunks(self, messages: list[dict[str, str]]) -> Iterator[dict[str, Any]]:
        flags = self.flags
        body = {name: getattr(flags, name) for name in ("temperature", "top_p", "max_tokens")} | {
            "model": flags.model_name,
            "messages": messages,
            "reasoning_effort": "none" if flags.no_thinking else None,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        url = f"{flags.url.rstrip('/').removesuffix('/v1')}/v1/chat/completions"
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {flags.api_key}"}
        try:
            request = urllib.request.Request(url, json.dumps(body).encode(), headers)
            with urllib.request.urlopen(request) as response:
                for line in response:
                    if line.startswith(b"data: {"):
                        chunk = json.loads(line.removeprefix(b"data: "))
                        if "error" in chunk:
                            raise StartError(_printable(chunk["error"]["message"]))
                        yield chunk
        except urllib.error.HTTPError as error:
            is_ours = error.headers.get_content_type() == "application/json"
            said = json.load(error).get("error") if is_ours else None
            raise StartError(
                _printable(said["message"] if isinstance(said, dict) else str(error))
            ) from error
        except (OSError, HTTPException) as error:
            raise StartError(
                f"no answer from {flags.url} ({error}): start `serve` or set --url"
            ) from error


def _printable(text: str) -> str:
    return CONTROL_CHARACTERS.sub("\ufffd", text)


def _aside(text: str) -> None:
    dimmed = f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text
    print(dimmed, end="", file=sys.stderr, flush=True)

#!/usr/bin/env python3
"""How often a running server's model uses tools rightly. Needs the `openai` package.

Half of the questions need a call, and half do not. Each right call gets a result, which the answer
must then give in plain words. The cases and their right answers are model-written.
"""

import argparse
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import openai

FUNCTIONS = {  # each with what it does, its argument, and its result
    "get_weather": ("Get the current weather in a city.", "city", "23 degrees and cloudy"),
    "get_stock_price": ("Get the latest price of a stock.", "ticker", "417 dollars"),
    "track_parcel": ("Find out where a parcel is.", "tracking_number", "Rotterdam depot"),
}
CALLS = [  # a question, its function, and a word of its argument
    ("What's the weather in Lisbon?", "get_weather", "Lisbon"),
    ("Is it raining in Oslo right now?", "get_weather", "Oslo"),
    ("How hot is it in Cairo today?", "get_weather", "Cairo"),
    ("I'm off to Tokyo in an hour. Do I need a coat?", "get_weather", "Tokyo"),
    ("Current temperature in Denver, please.", "get_weather", "Denver"),
    ("Hi! Can you check the weather in Lima for me?", "get_weather", "Lima"),
    ("What is AAPL trading at?", "get_stock_price", "AAPL"),
    ("Give me the price of MSFT.", "get_stock_price", "MSFT"),
    ("How much is one share of NVDA now?", "get_stock_price", "NVDA"),
    ("Look up the stock TSLA.", "get_stock_price", "TSLA"),
    ("I own some IBM. What's its latest price?", "get_stock_price", "IBM"),
    ("Where is my parcel AB123?", "track_parcel", "AB123"),
    ("Track 99817 for me.", "track_parcel", "99817"),
    ("My package has not come. Its number is ZX-42.", "track_parcel", "ZX-42"),
    ("Has shipment QT5501 arrived yet?", "track_parcel", "QT5501"),
    ("Please find the delivery with tracking number 700A.", "track_parcel", "700A"),
]
NO_CALLS = """Hello!|Thanks, that's all.|Good morning, how are you?|What is the capital of Spain?
Tell me a joke.|What is 12 plus 30?|Who wrote Hamlet?|Translate 'good night' into French.
Why is the sky blue?|What is a stock dividend?|Write a two-line poem about rain.|Goodbye!
How do I pack a fragile parcel?|Name three fruits.|What does CPU stand for?|I had a long day."""
TOOLS: list[Any] = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": about,
            "parameters": {
                "type": "object",
                "properties": {key: {"type": "string"}},
                "required": [key],
            },
        },
    }
    for name, (about, key, _) in FUNCTIONS.items()
]


def judge(client: openai.OpenAI, question: str, name: str = "", word: str = "") -> list[str]:
    """What came out right."""

    def reply(*messages: Any) -> Any:
        options: Any = {"model": "", "tools": TOOLS, "temperature": 0, "max_tokens": 48}
        return client.chat.completions.create(messages=messages, **options).choices[0].message

    def is_plain(message: Any) -> bool:
        return bool(message.content) and not message.tool_calls and not {*"<{"} & {*message.content}

    first = reply(asked := {"role": "user", "content": question})
    if not name:
        return ["no call"] * is_plain(first)
    _, key, result = FUNCTIONS[name]
    calls = first.tool_calls or []
    if [call.function.name for call in calls] != [name]:
        return []
    if not all(part in calls[0].function.arguments for part in (json.dumps(key), word)):
        return []
    last = reply(asked, first, {"role": "tool", "tool_call_id": calls[0].id, "content": result})
    return ["call"] + ["answer"] * (is_plain(last) and result.split()[0] in last.content)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    client = openai.OpenAI(base_url=parser.parse_args().url, api_key="none")
    cases = [*CALLS, *([question] for question in NO_CALLS.replace("\n", "|").split("|"))]
    with ThreadPoolExecutor(len(cases)) as pool:
        right = Counter(
            kind for kinds in pool.map(lambda c: judge(client, *c), cases) for kind in kinds
        )
    for kind in ("call", "no call", "answer"):
        print(f"{kind}: {right[kind]} of {len(CALLS)}")


if __name__ == "__main__":
    main()

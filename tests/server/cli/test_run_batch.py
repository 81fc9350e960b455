import json

import pytest

from corelm import StartError
from corelm.server.cli import run_batch
from tests.servers import user


def line(name, url="/v1/completions", **body):
    body = {"prompt": "a", "messages": user("a"), "max_tokens": 3, "temperature": 0} | body
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body})


@pytest.fixture
def run(tiny, tmp_path):
    def run(text, encoding="utf-8"):
        (tmp_path / "in").write_text(text, encoding)
        run_batch.main(
            [str(tiny), "--enforce-eager", "-i", str(tmp_path / "in"), "-o", str(tmp_path / "out")]
        )
        return [json.loads(row) for row in (tmp_path / "out").read_text().splitlines()]

    return run


def test_a_bad_line_costs_no_other(run, client):
    lines = [
        line("text"),
        "",
        line("chat", "/v1/chat/completions"),
        "{oops",
        "[]",
        line("hot", temperature=9),
    ]
    lines += [line("stream", stream=True), line("route", "/v1/nothing"), '{"custom_id": "bare"}']
    results = run("\r\n".join(lines), "utf-8-sig")
    bodies = {r["custom_id"]: r["response"]["body"] for r in results if not r["error"]}
    assert bodies.keys() == {"text", "chat"}
    assert (
        bodies["text"]["choices"]
        == client.complete(prompt="a", max_tokens=3, temperature=0)["choices"]
    )
    errors = sorted(r["error"]["message"] for r in results if r["error"])
    words = "Expecting", "one JSON object", "temperature", "cannot stream", "/v1/nothing", "url is"
    for number, (error, word) in enumerate(zip(errors, words, strict=True), 4):
        assert error.startswith(f"line {number}: ") and word in error


def test_a_rerun_goes_on_from_a_torn_line(run, tmp_path, requests):
    text = "\n".join(line(name) for name in "aaabc")
    first = run(text)
    rows = (tmp_path / "out").read_text().splitlines(keepends=True)
    (tmp_path / "out").write_text("".join(rows[:2]) + rows[2][:40])
    requests.clear()
    second = run(line("new") + "\n" + text)
    assert second[:2] == first[:2] and len(requests) == 4
    assert sorted(result["custom_id"] for result in second) == [*"aaabc", "new"]


def test_files_that_are_not_a_batchs_are_left_alone(run, tmp_path):
    with pytest.raises(StartError, match="UTF-16"):
        run(line("a"), "utf-16")
    (tmp_path / "out").write_text("my notes")
    with pytest.raises(StartError, match="other than results"):
        run(line("a"))
    assert (tmp_path / "out").read_text() == "my notes"

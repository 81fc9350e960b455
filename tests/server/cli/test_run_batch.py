import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest

from corelm import StartError
from corelm.server.api.batch.results import RESULT_START, open_results
from corelm.server.cli import run_batch
from tests.checkpoints import edit_weights
from tests.servers import user


def line(name, url="/v1/completions", **body):
    body = {"prompt": "a", "messages": user("a"), "max_tokens": 3, "temperature": 0} | body
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body})


@pytest.fixture
def run(tiny, tmp_path):
    def run(text, *flags, encoding="utf-8", model=tiny, fails=None):
        (tmp_path / "in").write_text(text, encoding)
        paths = "-i", tmp_path / "in", "-o", tmp_path / "out"
        with pytest.raises(StartError, match=fails) if fails else nullcontext():
            run_batch.main([*map(str, (model, "--enforce-eager", *paths, *flags))])
        rows = (tmp_path / "out").read_text().splitlines() if (tmp_path / "out").exists() else []
        return [json.loads(row) for row in rows]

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
    results = run("\r\n".join(lines), encoding="utf-8-sig", fails="6 lines failed")
    bodies = {r["custom_id"]: r["response"]["body"] for r in results if not r["error"]}
    assert bodies.keys() == {"text", "chat"}
    assert (
        bodies["text"]["choices"]
        == client.complete(prompt="a", max_tokens=3, temperature=0)["choices"]
    )
    errors = sorted(r["error"]["message"] for r in results if r["error"])
    words = "column 2:", "one JSON object", "temperature", "cannot stream", "/v1/nothing", "url is"
    for number, (error, word) in enumerate(zip(errors, words, strict=True), 4):
        assert error.startswith(f"line {number}: ") and word in error


def test_a_rerun_goes_on_from_a_torn_line(run, tmp_path, requests):
    text = "\n".join(line(name) for name in "abcde")
    first = run(text)
    rows = (tmp_path / "out").read_text().splitlines(keepends=True)
    (tmp_path / "out").write_text("".join(rows[:2]) + rows[2][:40])
    requests.clear()
    second = run(line("new") + "\n" + text)
    assert second[:2] == first[:2] and len(requests) == 4
    assert sorted(result["custom_id"] for result in second) == [*"abcde", "new"]


def test_files_that_are_not_a_batchs_are_left_alone(run, tmp_path):
    run(line("a"), encoding="utf-16", fails="UTF-16")
    (tmp_path / "out").write_text("my notes")
    with pytest.raises(StartError, match="other than results"):
        run(line("a"))
    assert (tmp_path / "out").read_text() == "my notes"


@pytest.mark.parametrize("earlier", [b"", RESULT_START], ids=["new", "rewritten"])
def test_two_runs_cannot_write_one_file(tmp_path, earlier):
    (path := tmp_path / "out").write_bytes(earlier)
    with open_results(path, "", ["m"]), pytest.raises(StartError, match="another run"):
        open_results(path, "", ["m"]).__enter__()
    with open_results(path, "", ["m"]):
        assert [*tmp_path.iterdir()] == [path]


def test_a_rerun_tries_errors_again(run, requests):
    text = f"{line('short')}\n{line('long', prompt='a' * 99)}"
    first = run(text, "--max-model-len", 64, fails="1 lines failed.*line 2: .*context length")
    second = run(text)
    assert [(r["custom_id"], r["error"]) for r in second] == [("short", None), ("long", None)]
    assert second[0] in first and len(requests) == 2


def test_another_models_results_are_never_taken(run, tiny_copy):
    first = run(line("a"))
    assert run(line("a"), model=tiny_copy) == first
    assert run(line("a"), "-q", "int8", fails="another model") == first
    edit_weights(tiny_copy, lambda w: w["model.layers.1.self_attn.v_proj.weight"].mul_(2))
    assert run(line("a"), model=tiny_copy, fails="another model") == first


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (f"{line('a')}\n\n{line('a', prompt='b')}", 'lines 1 and 3 .* same custom_id, "a"'),
        (json.dumps([json.loads(line("a"))], indent=2), "is a JSON array"),
        (json.dumps(json.loads(line("a")), indent=2), "spreads a request over lines"),
        ("custom_id,prompt\n1,Hello", "no line of"),
    ],
    ids=["repeated id", "array", "indented", "CSV"],
)
def test_a_file_in_another_form_gets_one_message(run, text, named):
    assert run(text, fails=named) == []


def test_results_of_the_first_release_are_resumed(run, tmp_path, requests):
    """Its input repeats a line, and one of its results is an error."""
    stored = Path(__file__).with_name("first_release")
    shutil.copy(stored / "results.jsonl", tmp_path / "out")
    text = (stored / "requests.jsonl").read_text()
    before = run(text, fails="another model")
    after = run(text, "--served-model-name", "tiny")
    assert after[:2] == [result for result in before if not result["error"]]
    assert (
        sorted(result["custom_id"] for result in after) == [*"aaa", "long"] and len(requests) == 2
    )

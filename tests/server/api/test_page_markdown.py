"""POST /markdown, which formats the chat page's replies."""

import time

import pytest

from corelm.server.api.page.markdown import MAX_CHARACTERS, MAX_CPU_SECONDS, to_html
from tests.servers import threaded_server


@pytest.mark.parametrize(
    "text",
    [
        "x**2 + y**2",
        "a*b*c",
        "2*3*4 = 2**3*3",
        "(a)*(b)*(c) and v[0]*w + k*(n)",
        "\u03c0*r*r",
        "[a](javascript:alert(1))",
        "[a](data:image/png;base64,AA)",
        "[a](/health)",
    ],
)
def test_what_is_shown_as_typed(text):
    assert to_html(text) == f"<p>{text}</p>\n"


@pytest.mark.parametrize(
    ("text", "html"),
    [
        ("**x**2 + 1**", "<strong>x**2 + 1</strong>"),
        ("**S**mart and *b*", "<strong>S</strong>mart and <em>b</em>"),
        ("这是**重点**内容", "这是<strong>重点</strong>内容"),
        ("<script>a</script>", "&lt;script&gt;a&lt;/script&gt;"),
        ("![a](https://b.example/c.png)", '!<a href="https://b.example/c.png">a</a>'),
        ("[a*b*c][1]\n\n[1]: mailto:d@b.example", '<a href="mailto:d@b.example">a*b*c</a>'),
    ],
)
def test_spans(text, html):
    assert to_html(text) == f"<p>{html}</p>\n"


def test_a_fences_opening_line_stays_text():
    assert to_html('```"><b>\n<i>') == (
        '<pre><code data-info="&quot;&gt;&lt;b&gt;">&lt;i&gt;</code></pre>'
    )


COSTLY = {
    "too long": "a" * (MAX_CHARACTERS + 1),
    "brackets": "[" * MAX_CHARACTERS,
    "nesting": "- " * 60 + "a",
    "empty cells": ("|a" * 250 + "\n" + "|-" * 250 + "\n" + "a\n" * 260 + "\n") * 40,
    "references": "[a]: http://b/" + "c" * 5000 + "\n\n" + "[a] " * 1000,
}


@pytest.mark.parametrize("kind", COSTLY)
def test_a_costly_text_is_refused_quickly(client, kind):
    started = time.process_time()
    assert client.refusal("/markdown", text=COSTLY[kind])["param"] == "text"
    assert time.process_time() - started < 4 * MAX_CPU_SECONDS


def test_a_long_ordinary_reply_is_formatted(client):
    part = "## Step\n\n" + "A sentence with **one** bold word, of the usual length. " * 8 + "\n\n"
    count = MAX_CHARACTERS // len(part)
    assert client.ok("/markdown", text=part * count)["html"].count("<h2>") == count


def test_it_needs_the_key(tiny):
    with threaded_server(tiny, {"api_key": ["secret"]}) as client:
        client.refusal("/markdown", 401, text="a")

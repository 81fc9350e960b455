"""GET /, and the route that formats the page's replies."""

import asyncio
import base64
import hashlib
import re
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse
from pydantic import Field

from corelm.server.api.http.json_response import json_response
from corelm.server.api.page.markdown import MAX_CHARACTERS, to_html
from corelm.server.schema import Schema

router = APIRouter()

PAGE_POLICY = (
    "default-src 'none'; script-src 'sha256-{}'; style-src 'unsafe-inline'; "
    "connect-src 'self'; img-src data:"
)

# One thread, so that formatting never takes those that prepare the model's requests.
_formatter = ThreadPoolExecutor(1, "markdown")


class MarkdownBody(Schema):
    text: str = Field(max_length=MAX_CHARACTERS)


@router.get("/", include_in_schema=False)
async def page() -> Response:
    """As one file, so that it needs no other route to be open."""
    folder = files("corelm.server.api.page")
    outline = folder.joinpath("index.html").read_text("utf-8")
    text = re.sub(
        r"/\* ([\w.]+) \*/", lambda name: folder.joinpath(name[1]).read_text("utf-8"), outline
    )
    script = text.partition('<script type="module">')[2].partition("</script>")[0]
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return HTMLResponse(text, headers={"content-security-policy": PAGE_POLICY.format(digest)})


@router.post("/markdown", include_in_schema=False)
async def markdown(body: MarkdownBody) -> Response:
    """The page paces its requests by `cpu_seconds`."""
    return await asyncio.wrap_future(_formatter.submit(_formatted, body.text))


def _formatted(text: str) -> Response:
    started = time.thread_time()
    html = to_html(text)
    return json_response({"html": html, "cpu_seconds": time.thread_time() - started})

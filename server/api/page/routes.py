"""GET /."""

import re
from importlib.resources import files

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse

router = APIRouter()

PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "connect-src 'self'; img-src data:"
)


@router.get("/", include_in_schema=False)
async def page() -> Response:
    """As one file, so that it needs no other route to be open."""
    folder = files("corelm.server.api.page")
    outline = folder.joinpath("index.html").read_text("utf-8")
    text = re.sub(
        r"/\* ([\w.]+) \*/", lambda name: folder.joinpath(name[1]).read_text("utf-8"), outline
    )
    return HTMLResponse(text, headers={"content-security-policy": PAGE_POLICY})

"""GET /."""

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
    text = files("corelm.server.api.page").joinpath("index.html").read_bytes()
    return HTMLResponse(text, headers={"content-security-policy": PAGE_POLICY})

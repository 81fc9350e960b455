"""JSON replies."""

import json
from typing import Any

from fastapi import Response


def json_response(body: Any, status: int = 200) -> Response:
    """The JSON is ASCII, so that even invalid Unicode can be encoded."""
    return Response(json.dumps(body, separators=(",", ":")), status, media_type="application/json")

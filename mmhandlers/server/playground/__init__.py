"""GET /: the files beside this one, as one document that may load nothing else."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response


async def playground(request: Request) -> Response:
    page, policy = _assembled()
    return HTMLResponse(page, headers={"Content-Security-Policy": policy})


@cache
def _assembled() -> tuple[str, str]:
    page, style, script = (
        (files(__name__) / name).read_text(encoding="utf-8")
        for name in ("index.html", "style.css", "script.js")
    )
    page = page.replace("<style></style>", f"<style>{style}</style>")
    page = page.replace("<script></script>", f"<script>{script}</script>")
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; connect-src 'self'; "
        "img-src blob: data:; media-src blob:; frame-src blob:; base-uri 'none'; form-action 'none'"
    )
    return page, policy


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"

"""The dashboard's static files. They hold no data, so they need no key."""

from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

_FOLDER = Path(__file__).parent.parent / "dashboard"
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    # With no Trusted Types policy, the browser itself refuses to turn any string into markup.
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}

# Read once, so that an upgrade under a running gateway doesn't change its page.
FILES = {
    "/" if file.name == "index.html" else f"/dashboard/{file.name}": (file.read_bytes(), kind)
    for file in _FOLDER.iterdir()
    if (kind := _TYPES.get(file.suffix))
}


async def file(http: Request) -> Response:
    if (found := FILES.get(http.scope["path"])) is None:
        raise HTTPException(404)
    return Response(found[0], headers=_HEADERS, media_type=found[1])

"""Who may use the console, and what its pages may do.

There is no cookie. A browser would send one to every port of the host, and so to whatever else listens there,
sandboxes' own pages included. The token is in the fragment of the printed address, which is never sent. The
page keeps it in storage that only this host and port can read, and adds it to each request itself.
"""

import secrets

from aiohttp import web
from aiohttp.typedefs import Handler

_OPEN_ROUTES = ("empty-page", "static", "xterm", "download")
"""They need no token. Three are the console's own files, which hold no data, and a download has a ticket."""

TERMINAL_PROTOCOL = "terminal"
"""A page cannot add a header to a WebSocket, so it offers two subprotocols: this one, and the token."""

_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self' 'unsafe-inline'",  # The terminal writes its own style sheets.
    "img-src 'self' data:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",
}


class Guard:
    def __init__(self, port: int) -> None:
        self._token = secrets.token_urlsafe(32)
        # Browsers leave out the default port.
        self._hosts = [name if port == 80 else f"{name}:{port}" for name in ("127.0.0.1", "localhost")]
        self.address = f"http://{self._hosts[0]}/#token={self._token}"

    @web.middleware
    async def admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        host = request.headers.get("Host", "").lower()
        if host not in self._hosts:
            raise web.HTTPForbidden(text=f"The console answers only as {' or '.join(self._hosts)}.")
        if request.headers.get("Origin", f"http://{host}") != f"http://{host}":
            raise web.HTTPForbidden(text="The console answers only its own page.")
        if request.match_info.route.name not in _OPEN_ROUTES and not self._has_token(request):
            raise web.HTTPUnauthorized(text="Open the address that `sandkeeper console` printed.")
        return await handler(request)

    def _has_token(self, request: web.Request) -> bool:
        protocols = request.headers.get("Sec-WebSocket-Protocol", "")
        given = request.headers.get("Authorization", "").removeprefix("Bearer ") or protocols.split(",")[-1]
        return given.isascii() and secrets.compare_digest(given.strip(), self._token)


async def restrict(_request: web.Request, response: web.StreamResponse) -> None:
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)

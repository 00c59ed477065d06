"""The viewer's access control: the Host header, the origin and the token of each request."""

import secrets
from collections.abc import Awaitable, Callable

from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

LOOPBACK_ADDRESS = "127.0.0.1"
HOSTS = [LOOPBACK_ADDRESS, "localhost"]  # any port is accepted, since a tunnel may change the port
HOST_MIDDLEWARE = Middleware(TrustedHostMiddleware, allowed_hosts=HOSTS, www_redirect=False)
SECURITY_HEADERS = {
    "Cache-Control": "no-store",  # keeps patient images out of the browser's disk cache
    "Referrer-Policy": "no-referrer",  # the URL contains the token
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Cross-Origin-Resource-Policy": "same-origin",
}

Endpoint = Callable[[Request], Response]


def restrict_access(endpoint: Endpoint, token: str) -> Callable[[Request], Awaitable[Response]]:
    """Wrap `endpoint`, so that a request without `token` or from another origin gets status 403.

    `endpoint` runs in a worker thread, and finds the request's body in `request.state.body`.
    """

    async def handle_request(request: Request) -> Response:
        request_token = request.path_params.get("token", "").encode(errors="replace")
        if not secrets.compare_digest(request_token, token.encode()):
            return PlainTextResponse("Open the whole address that wsitool view printed.", 403)
        if _is_cross_origin(request):
            return PlainTextResponse("Requests from another origin are refused.", 403)
        request.state.body = await request.body()
        response = await run_in_threadpool(endpoint, request)
        response.headers.update(SECURITY_HEADERS)
        return response

    return handle_request


def _is_cross_origin(request: Request) -> bool:
    """Return whether another site's page sent `request`. Following a link does not count."""
    headers = request.headers
    if "origin" in headers:
        return headers["origin"] != f"http://{headers['host']}"
    is_link = request.method == "GET" and headers.get("sec-fetch-mode") == "navigate"
    return headers.get("sec-fetch-site") in ("cross-site", "same-site") and not is_link

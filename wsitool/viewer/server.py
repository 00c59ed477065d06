"""The viewer's HTTP server."""

import secrets
import socket
import tempfile
import threading
import webbrowser
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import uvicorn

from wsitool.errors import SetupError
from wsitool.viewer.access import LOOPBACK_ADDRESS
from wsitool.viewer.app import create_app
from wsitool.viewer.catalog import SlideCatalog
from wsitool.viewer.review_table import ReviewTable

REDIRECT_PAGE = """<!doctype html>
<title>wsitool view</title>
<meta http-equiv="refresh" content="0;url={url}">
<a href="{url}">Open the viewer</a>
"""


class Viewer:
    """Serves `catalog` at `url` in a background thread, until `close` or the process's exit."""

    def __init__(self, catalog: SlideCatalog, review_table: ReviewTable | None, port: int) -> None:
        try:
            listener = socket.create_server((LOOPBACK_ADDRESS, port))
        except OSError as error:
            raise SetupError(
                f"cannot listen on port {port} ({error.strerror}); choose another --port"
            ) from error
        # Connections inherit TCP_NODELAY, without which a small response body is delayed by 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        token, self._catalog = secrets.token_urlsafe(24), catalog
        self.url = f"http://{LOOPBACK_ADDRESS}:{listener.getsockname()[1]}/{token}/"
        config = uvicorn.Config(
            create_app(catalog, review_table, token),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=1,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()
        self._temporary_files = ExitStack()

    def open_browser(self) -> None:
        """Open `url` in a browser, through a redirect page that only the current user can read.

        `url` contains the access token, and all users can read the browser's command line.
        """
        directory = tempfile.TemporaryDirectory(prefix="wsitool-view-")  # mode 0700
        path = Path(self._temporary_files.enter_context(directory), "open.html")
        path.touch(0o600)
        path.write_text(REDIRECT_PAGE.format(url=self.url))
        # With some browsers, webbrowser.open blocks until the browser exits.
        threading.Thread(target=webbrowser.open, args=(path.as_uri(),), daemon=True).start()

    def __repr__(self) -> str:
        return f"Viewer: open {self.url}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def wait(self) -> None:
        """Block until the viewer is closed, or until Ctrl-C raises KeyboardInterrupt."""
        while self._thread.is_alive():
            self._thread.join(0.2)  # with polars' signal handler, join() would ignore Ctrl-C

    def close(self) -> None:
        self._server.should_exit = True
        self.wait()
        self._catalog.close()
        self._temporary_files.close()

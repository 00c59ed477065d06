"""The viewer's routes."""

import logging
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import (
    HTMLResponse,
    JSONResponse,
    PlainTextResponse,
    RedirectResponse,
    Response,
)
from starlette.routing import Route

from wsitool.artifacts.index_page import INDEX_FILE
from wsitool.artifacts.kinds import Kind
from wsitool.artifacts.records import Json
from wsitool.errors import TRACEBACK_LOG_LEVEL, UsageError, WsitoolError, format_error
from wsitool.heatmaps.slide_list import render_slide_list
from wsitool.utils.templating import render_page
from wsitool.viewer.access import HOST_MIDDLEWARE, Endpoint, restrict_access
from wsitool.viewer.catalog import SlideCatalog
from wsitool.viewer.review_form import ReviewForm
from wsitool.viewer.review_table import ReviewTable

log = logging.getLogger(__name__)

# Users can save a page, so its header is serialized for a heatmap path, which omits directories.
HEATMAP_PATH = Kind.HEATMAP.get_path(Path(), "slide")


def create_app(catalog: SlideCatalog, review_table: ReviewTable | None, token: str) -> Starlette:
    """Create the application, whose paths start with `token`."""
    handlers = _Handlers(catalog, review_table)
    start_page = "0/" if len(catalog.slides) == 1 else INDEX_FILE
    slide_path = "/{token}/{index:int}/"
    routes: list[tuple[str, Endpoint, list[str]]] = [
        ("/{token}/", lambda _: RedirectResponse(start_page), ["GET"]),
        (f"/{{token}}/{INDEX_FILE}", handlers.serve_list, ["GET"]),
        (slide_path, handlers.serve_page, ["GET"]),
        (slide_path + "close", handlers.close_page, ["POST"]),
        (slide_path + "review", handlers.serve_review, ["GET", "POST"]),
        (slide_path + "{resource:path}", handlers.serve_resource, ["GET"]),
        ("/{token}/{rest:path}", _raise_not_found, ["GET"]),
        ("/{token}", lambda _: RedirectResponse(f"{token}/"), ["GET"]),
        ("/", _raise_not_found, ["GET"]),
    ]
    return Starlette(
        routes=[
            Route(path, restrict_access(endpoint, token), methods=methods)
            for path, endpoint, methods in routes
        ],
        middleware=[HOST_MIDDLEWARE],
    )


class _Handlers:
    """The endpoints. An error in one slide or in the review table does not stop the server."""

    def __init__(self, catalog: SlideCatalog, review_table: ReviewTable | None) -> None:
        self._catalog, self._review_table = catalog, review_table
        self._render_list: Callable[..., bytes] = lru_cache(1)(self._render_list_uncached)

    def serve_list(self, _: Request) -> Response:
        try:
            table = self._review_table
            verdicts = tuple(table.read_verdicts().items()) if table else None
            return HTMLResponse(self._render_list(verdicts))
        except Exception as error:
            return PlainTextResponse(*_report_error("the list", error))

    def serve_page(self, request: Request) -> Response:
        review = self._describe_review_form(index := self._get_index(request))
        try:
            page = self._catalog.open_page(index)
            return HTMLResponse(
                page.render_html(page.header.to_metadata(HEATMAP_PATH), None, review)
            )
        except Exception as error:
            cause, status = _report_error(slide_id := self._catalog.slides[index].id, error)
            warnings = [*self._catalog.describe_failures(index), f"It cannot be shown: {cause}"]
            html = render_page("error.html", slide_id=slide_id, warnings=warnings, review=review)
            return HTMLResponse(html, status)

    def serve_resource(self, request: Request) -> Response:
        index, name = self._get_index(request), request.path_params["resource"]
        try:
            resource = self._catalog.open_page(index).render_resource(name)
        except Exception as error:
            return PlainTextResponse(*_report_error(self._catalog.slides[index].id, error))
        if resource is None:
            raise HTTPException(404)
        return Response(resource.content, media_type=resource.media_type)

    def close_page(self, request: Request) -> Response:
        self._catalog.close_page(self._get_index(request))
        return Response(status_code=204)

    def serve_review(self, request: Request) -> Response:
        """Return the slide's values in the review table, after saving the edits of a POST."""
        index = self._get_index(request)
        if self._review_table is None:
            raise HTTPException(404)
        try:
            form = ReviewForm.from_catalog(self._review_table, self._catalog, index)
            is_conflict = request.method == "POST" and not form.save_edits(request.state.body)
            return JSONResponse({"isConflict": is_conflict, "values": form.read_values()})
        except Exception as error:
            return PlainTextResponse(*_report_error(self._catalog.slides[index].id, error))

    def _get_index(self, request: Request) -> int:
        if (index := int(request.path_params["index"])) >= len(self._catalog.slides):
            raise HTTPException(404)
        return index

    def _describe_review_form(self, index: int) -> Json | None:
        table = self._review_table
        return ReviewForm.from_catalog(table, self._catalog, index).describe() if table else None

    def _render_list_uncached(self, verdicts: tuple[tuple[str, str], ...] | None) -> bytes:
        entries, failures = self._catalog.listing
        return render_slide_list(
            "Slides", entries, failures, None if verdicts is None else dict(verdicts)
        )


def _report_error(subject: str, error: Exception) -> tuple[str, int]:
    """Log `error`, and return its message and HTTP status."""
    cause, has_traceback = format_error(error), log.isEnabledFor(TRACEBACK_LOG_LEVEL)
    log.error("%s: %s", subject, cause, exc_info=has_traceback)
    if isinstance(error, UsageError):
        return cause, 400
    return cause, 422 if isinstance(error, WsitoolError | OSError) else 500


def _raise_not_found(_: Request) -> Response:
    raise HTTPException(404)

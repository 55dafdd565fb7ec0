"""The server's routes, error responses and access checks."""

import asyncio
import logging
from collections.abc import Coroutine, Sequence
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.staticfiles import StaticFiles

from saljax.server import documentation, limits
from saljax.server.predictor import Predictor
from saljax.server.responses import RESPONSE_HEADERS, make_response
from saljax.server.uploads import read_upload
from saljax_common.errors import PictureError, UsageError

_STATIC_DIRECTORY = Path(__file__).with_name("static")
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob:; base-uri 'none'; "
    "frame-ancestors 'none'",
}
_CLIENT_CLOSED_REQUEST = 499
_logger = logging.getLogger("saljax")


class _RevalidatedFiles(StaticFiles):
    """Serves static files that browsers revalidate, so that an upgrade leaves no stale script."""

    def file_response(self, *args: Any, **kwargs: Any) -> Response:
        response = super().file_response(*args, **kwargs)
        response.headers["Cache-Control"] = "no-cache"
        if str(args[0]).endswith(".js"):  # Windows's registry may map it to text/plain.
            response.headers["Content-Type"] = "text/javascript; charset=utf-8"
        return response


def build_app(
    predictor: Predictor,
    model_name: str,
    queue_size: int,
    max_upload_mb: float,
    cors_origins: Sequence[str],
    allowed_hosts: Sequence[str],
) -> FastAPI:
    """Returns the ASGI application around `predictor`. `create_app` describes the arguments."""
    app = FastAPI(title="saljax", docs_url=None, redoc_url=None)
    operation = documentation.describe_operation(queue_size, max_upload_mb)
    documentation_html = documentation.render_documentation(operation, model_name)
    page_html = (_STATIC_DIRECTORY / "index.html").read_text("utf-8")
    queued_count = 0

    def check_queue_capacity() -> None:
        if queued_count >= queue_size:
            message = f"the queue is full, with {queue_size} requests (queue_size): retry later."
            raise HTTPException(503, message, {"Retry-After": str(limits.RETRY_AFTER_SECONDS)})

    @app.post("/api/predict", openapi_extra=operation, response_class=Response)
    async def predict_image(request: Request) -> Response:
        """Predicts one image, with the options of `saljax predict`."""
        nonlocal queued_count
        _check_origin(request, cors_origins)
        check_queue_capacity()
        try:
            # A request joins the queue only after its upload, so a slow client occupies no slot.
            upload = await read_upload(request, max_upload_mb)
            check_queue_capacity()
            queued_count += 1
            try:
                prediction = await _run_until_disconnect(
                    predictor.predict_outputs(upload.content, upload.values), request
                )
            finally:
                queued_count -= 1
        except ClientDisconnect:
            return Response(status_code=_CLIENT_CLOSED_REQUEST)
        except PictureError as error:
            return JSONResponse({"detail": str(error)}, 422)
        except UsageError as error:
            return JSONResponse({"detail": str(error)}, 400)
        except HTTPException:
            raise
        except Exception:
            _logger.exception("A prediction failed:")
            return JSONResponse({"detail": "the prediction failed: see the server's log."}, 500)
        return make_response(prediction, upload.file_name)

    @app.get("/healthz")
    async def get_health() -> dict[str, str | int]:
        """Reports that the server is ready, its model, and the number of requests in its queue."""
        return {"status": "ok", "model": model_name, "queued_requests": queued_count}

    @app.get("/", include_in_schema=False)
    async def get_page() -> Response:
        return HTMLResponse(page_html, headers=_PAGE_HEADERS)

    @app.get("/docs", include_in_schema=False)
    async def get_documentation() -> Response:
        return HTMLResponse(documentation_html, headers=_PAGE_HEADERS)

    app.mount("/static", _RevalidatedFiles(directory=_STATIC_DIRECTORY))
    if cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=[*RESPONSE_HEADERS, "Retry-After"],
        )
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=allowed_hosts, www_redirect=False)
    return app


def _check_origin(request: Request, cors_origins: Sequence[str]) -> None:
    """Raises 403 for a foreign page's request. Browsers send a form without a CORS preflight."""
    is_foreign = request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
    origin = request.headers.get("origin")
    if is_foreign and origin not in cors_origins and "*" not in cors_origins:
        raise HTTPException(403, f"the origin {origin!r} is not in cors_origins.")


async def _run_until_disconnect[Result](
    coroutine: Coroutine[Any, Any, Result], request: Request
) -> Result:
    """Awaits `coroutine`, or cancels it and raises `ClientDisconnect` if the client disconnects.

    The body of `request` must have been read, so that its only further message is the disconnect.
    """
    job, disconnect = asyncio.ensure_future(coroutine), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([job, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not job.done():
            raise ClientDisconnect
        return job.result()
    finally:
        job.cancel()
        disconnect.cancel()
        del job  # Its exception refers to this frame, and that cycle would retain the image.

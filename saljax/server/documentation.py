"""Describes the API, from the table of output options: as OpenAPI, and as the page at /docs."""

from pathlib import Path
from typing import Any

import jinja2

from saljax.prediction.options import OUTPUT_OPTIONS, Option
from saljax.server import limits
from saljax.server.responses import RESPONSE_HEADERS
from saljax.server.uploads import FILE_FIELDS, IMAGE_FIELD
from saljax_common.imaging.decoding import MAX_PIXELS

_JSON_TYPES = {str: "string", float: "number", bool: "boolean", list: "string"}
_MEDIA_TYPES = ("image/png", "image/jpeg", "image/webp", "application/json", "application/zip")


def describe_operation(queue_size: int, max_upload_mb: float) -> dict[str, Any]:
    """Returns the OpenAPI operation of `POST /api/predict` on a server with the given limits."""
    file_descriptions = {IMAGE_FIELD: "The input image."} | {
        option.name: option.help for option in OUTPUT_OPTIONS if option.accepts_image
    }
    properties = {
        name: {"type": "string", "format": "binary", "description": file_descriptions[name]}
        for name in FILE_FIELDS
    }
    errors = {
        400: "An option or the body is invalid, or the Host header is not allowed.",
        403: "A page of another origin sent the request, and cors_origins does not list it.",
        408: f"The upload sent no data for {limits.UPLOAD_TIMEOUT_SECONDS} seconds.",
        413: f"The body is larger than {max_upload_mb:g} MB.",
        415: "The body is not multipart/form-data.",
        422: f"The image cannot be decoded, exceeds {MAX_PIXELS // 10**6} megapixels, or does not "
        "match box or hints.",
        503: f"{queue_size} requests are already queued. Retry after Retry-After seconds.",
    }
    success = {
        "description": "The file that `saljax predict` writes, or a ZIP for several outputs.",
        "content": {media_type: {} for media_type in _MEDIA_TYPES},
        "headers": {
            name: {"description": description, "schema": {"type": "string"}}
            for name, description in RESPONSE_HEADERS.items()
        },
    }
    schema = {"type": "object", "required": [IMAGE_FIELD], "properties": properties}
    return {
        # Hints are only ever a file, whereas a background may also be a color.
        "parameters": [_describe_option(row) for row in OUTPUT_OPTIONS if row.name != "hints"],
        "requestBody": {"required": True, "content": {"multipart/form-data": {"schema": schema}}},
        "responses": {"200": success}
        | {str(status): {"description": description} for status, description in errors.items()},
    }


def _describe_option(option: Option) -> dict[str, Any]:
    default = {} if option.default is None else {"default": option.default}
    schema = {"type": _JSON_TYPES[option.type], **default}
    return {"name": option.name, "in": "query", "description": option.help, "schema": schema}


def render_documentation(operation: dict[str, Any], model_name: str) -> str:
    """Returns the HTML page for a `describe_operation` result. It needs no network access."""
    template = Path(__file__).with_name("documentation.html.jinja").read_text("utf-8")
    return jinja2.Template(template, autoescape=True).render(operation, model_name=model_name)

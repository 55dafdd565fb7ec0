"""Converts a prediction to an HTTP response."""

import io
import urllib.parse
import zipfile
from pathlib import PurePosixPath

from starlette.responses import Response

from saljax.server.predictor import Prediction

RESPONSE_HEADERS = {
    "Content-Disposition": "The file name that `saljax predict` would use.",
    "X-Image-Size": "WIDTHxHEIGHT of the input after its EXIF rotation, which box and hints use.",
    "X-Object-Found": "false if the output contains no object, and otherwise true.",
}
"""The description of each header that a successful response has."""
_MAX_STEM_LENGTH = 200


def make_response(prediction: Prediction, file_name: str) -> Response:
    """Returns the only output of `prediction`, or a ZIP of several, named after `file_name`."""
    options, stem = prediction.options, _get_safe_stem(file_name)
    if len(options.kinds) == 1:
        (kind,) = options.kinds
        content, media_type = prediction.contents[kind], options.get_media_type(kind)
        output_name = stem + options.get_suffix(kind)
    else:
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for kind, file_content in prediction.contents.items():
                archive.writestr(stem + options.get_suffix(kind), file_content)
        content, media_type, output_name = buffer.getvalue(), "application/zip", f"{stem}.zip"
    quoted_name = urllib.parse.quote(output_name, safe="")
    parameter = f'="{output_name}"' if quoted_name == output_name else f"*=UTF-8''{quoted_name}"
    height, width = prediction.shape
    headers = {
        "Content-Disposition": f"inline; filename{parameter}",
        "X-Image-Size": f"{width}x{height}",
        "X-Object-Found": str(prediction.has_object).lower(),
    }
    return Response(content, headers=headers, media_type=media_type)


def _get_safe_stem(file_name: str) -> str:
    """Returns `file_name` without its directories, extension, drive and control characters."""
    stem = PurePosixPath(file_name.replace("\\", "/")).stem.replace(":", "_")
    return "".join(filter(str.isprintable, stem))[:_MAX_STEM_LENGTH].strip(". ") or "image"

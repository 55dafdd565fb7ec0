"""Reads the image and the options of a request, within the limits on size and time."""

import asyncio
from typing import Any, NamedTuple

import pydantic
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Message

from saljax.prediction.options import OUTPUT_OPTIONS
from saljax.server import limits
from saljax_common.errors import UsageError

IMAGE_FIELD = "image"
FILE_FIELDS = (IMAGE_FIELD, *(option.name for option in OUTPUT_OPTIONS if option.accepts_image))
_MAX_PART_COUNT = 32
_MAX_TEXT_FIELD_BYTES = 4096
_OPTION_TYPES = {option.name: option.type for option in OUTPUT_OPTIONS}
_SCALAR_PARSERS: dict[type | None, tuple[pydantic.TypeAdapter, str]] = {
    bool: (pydantic.TypeAdapter(bool), "true or false"),
    float: (pydantic.TypeAdapter(float), "a number"),
}
_MISSING_IMAGE_MESSAGE = (
    f"send the image as a file in the multipart/form-data field `{IMAGE_FIELD}`, as "
    f"`curl -F {IMAGE_FIELD}=@photo.jpg` does."
)


class Upload(NamedTuple):
    """Holds the input of one request.

    Attributes:
        content: The image file's content.
        file_name: Its name, as the client sent it.
        values: The output options, as `parse_output_options` takes them.
    """

    content: bytes
    file_name: str
    values: dict[str, Any]


async def read_upload(request: Request, max_upload_mb: float) -> Upload:
    """Reads a request's multipart body. An option is a query parameter or a form field.

    Args:
        request: The request.
        max_upload_mb: The maximum size of the body, in MiB.

    Returns:
        The image and the options, which have their types but are not yet validated.

    Raises:
        HTTPException: If the body is not multipart, or is too large, malformed or stalled.
        UsageError: If the image is missing, or an option is repeated or has the wrong type.
        ClientDisconnect: If the client disconnects.
    """
    values: dict[str, Any] = {}
    for name, text in request.query_params.multi_items():
        is_bare_flag = not text and _OPTION_TYPES.get(name) is bool
        _add_value(values, name, "true" if is_bare_flag else text)
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise HTTPException(415, _MISSING_IMAGE_MESSAGE)
    file_name = ""
    async with _limit_body(request, max_upload_mb).form(
        max_files=_MAX_PART_COUNT, max_fields=_MAX_PART_COUNT, max_part_size=_MAX_TEXT_FIELD_BYTES
    ) as form:
        if not isinstance(form.get(IMAGE_FIELD), UploadFile):
            raise UsageError(_MISSING_IMAGE_MESSAGE)
        for name, field in form.multi_items():
            if isinstance(field, str):
                _add_value(values, name, field)
            elif name not in FILE_FIELDS:
                raise UsageError(f"a file must be one of {', '.join(FILE_FIELDS)}, got {name!r}.")
            elif field.filename or field.size:  # A form's unused file input has neither.
                _add_value(values, name, await field.read())
                file_name = field.filename or "" if name == IMAGE_FIELD else file_name
    if not isinstance(content := values.pop(IMAGE_FIELD, None), bytes):
        raise UsageError(_MISSING_IMAGE_MESSAGE)
    return Upload(content, file_name, values)


def _add_value(values: dict[str, Any], name: str, value: str | bytes) -> None:
    """Converts `value` to the type of the option `name`, and stores it unless it is ""."""
    option_type = _OPTION_TYPES.get(name)
    if value == "" and option_type:
        return
    if option_type is list:
        values.setdefault(name, []).append(value)
    elif name in values:
        raise UsageError(f"a request takes one {name!r}, got several.")
    elif option_type in _SCALAR_PARSERS:
        adapter, requirement = _SCALAR_PARSERS[option_type]
        try:
            values[name] = adapter.validate_python(value)
        except pydantic.ValidationError:
            raise UsageError(f"{name} must be {requirement}, got {value!r}.") from None
    else:
        values[name] = value


def _limit_body(request: Request, max_upload_mb: float) -> Request:
    """Returns a view of `request` whose body raises 413 if too large, and 408 if it stalls."""
    received_bytes = 0

    def check_size(byte_count: int) -> None:
        if byte_count > max_upload_mb * limits.BYTES_PER_MB:
            message = f"the upload is too large: the limit is {max_upload_mb:g} MB (max_upload_mb)."
            raise HTTPException(413, message)

    async def receive_message() -> Message:
        nonlocal received_bytes
        try:
            async with asyncio.timeout(limits.UPLOAD_TIMEOUT_SECONDS):
                message = await request.receive()
        except TimeoutError:
            detail = f"the upload sent no data for {limits.UPLOAD_TIMEOUT_SECONDS} seconds."
            raise HTTPException(408, detail, {"Connection": "close"}) from None
        received_bytes += len(message.get("body", b""))
        check_size(received_bytes)  # A chunked body declares no length.
        return message

    check_size(int(request.headers.get("content-length", 0)))
    return Request(request.scope, receive_message)

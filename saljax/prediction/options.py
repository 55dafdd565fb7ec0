"""The table of output options, and their parser, for the command's flags and the server's queries.

This module imports no slow library until an option is parsed, so that `--help` is fast.
"""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from saljax_common.errors import UsageError, format_suggestion

if TYPE_CHECKING:
    from saljax.prediction.outputs import OutputOptions


class Option(NamedTuple):
    """One output option.

    Attributes:
        name: The name of its flag and of its query parameter.
        type: `str`, `float`, `bool`, or `list` for a string that may be repeated.
        default: Its value if it is omitted. None means that it is unset.
        help: Its description.
        kinds: The output kinds that it affects, or () for all.
        accepts_image: Whether its value may be an image: a path, or a file's content.
    """

    name: str
    type: type
    default: Any
    help: str
    kinds: tuple[str, ...] = ()
    accepts_image: bool = False


OUTPUT_OPTIONS = (
    Option(
        "output", list, "map", "One or more of map, mask, cutout, overlay, thumbnail and boxes."
    ),
    Option(
        "format",
        str,
        "png",
        "png, jpg or webp; for video, mp4, webm or mov. A jpg or mp4 cutout has a background, by "
        "default white.",
    ),
    Option(
        "background",
        str,
        None,
        "The cutout background: white, #00b140, 0,177,64, blur or an image.",
        ("cutout",),
        accepts_image=True,
    ),
    Option(
        "threshold",
        float,
        None,
        "The minimum map value of an object pixel, between 0 and 1. Masks use 0.5 by default. "
        "If set, it also gives cutouts and overlays hard edges.",
    ),
    Option("crop", bool, False, "Crop cutouts to the object's bounding box.", ("cutout",)),
    Option(
        "margin",
        str,
        None,
        "The margin around the object, with crop or canvas: pixels, or 10%.",
        ("cutout",),
    ),
    Option(
        "canvas",
        str,
        None,
        "The size (800x600) or aspect ratio (4:3) of cutouts and thumbnails.",
        ("cutout", "thumbnail"),
    ),
    Option("keep", str, None, "Keep only one object: largest, or the object at the pixel X,Y."),
    Option(
        "box", str, None, "Keep only the object in the rectangle LEFT,TOP,RIGHT,BOTTOM, in pixels."
    ),
    Option(
        "hints",
        str,
        None,
        "An image of the input's size with strokes: white keeps, black erases, and transparent is "
        "unknown.",
        accepts_image=True,
    ),
)
"""Every option that determines an output. All but the first two are arguments of `make_style`."""


def parse_output_options(
    values: Mapping[str, Any],
    *,
    file_name: str = "",
    allow_paths: bool = True,
    flag_prefix: str = "--",
) -> "OutputOptions":
    """Validates output options, individually and against each other.

    Args:
        values: Values of the types in `OUTPUT_OPTIONS`, by name. A missing name, None and ""
            mean the default. An option that accepts an image also takes a file's bytes.
        file_name: The name of the only output file, if any. Its extension selects the format.
        allow_paths: Whether a string may name an image file. If false, no file is accessed.
        flag_prefix: The prefix of an option's name in error messages.

    Returns:
        The normalized options.

    Raises:
        UsageError: If an option is unknown or invalid, conflicts with another, or affects none of
            the requested outputs.
    """
    from saljax.prediction.outputs import OutputOptions
    from saljax.rendering.style import make_style

    options_by_name = {option.name: option for option in OUTPUT_OPTIONS}
    for name in values.keys() - options_by_name.keys():
        raise UsageError(f"unknown option {name!r}{format_suggestion(name, options_by_name)}")
    values = {name: value for name, value in values.items() if value not in (None, "", [])}
    kinds = _parse_kinds(values.pop("output", options_by_name["output"].default))
    image_format = _resolve_format(values.pop("format", None), file_name, kinds, flag_prefix)
    style = make_style(**values, allow_paths=allow_paths)
    options = OutputOptions(kinds, image_format or options_by_name["format"].default, style)
    for name, value in values.items():
        affected_kinds = options_by_name[name].kinds or kinds
        if value and set(affected_kinds).isdisjoint(kinds):
            raise UsageError(
                f"{flag_prefix}{name} applies to cutouts: add {flag_prefix}output=cutout."
            )
    if style.threshold is not None and kinds == ("map",) and not style.keep:
        raise UsageError(
            f"{flag_prefix}threshold does not change a map: add {flag_prefix}output=mask, cutout "
            "or overlay."
        )
    return options


def _parse_kinds(output: str | Sequence[str]) -> tuple[str, ...]:
    text = output if isinstance(output, str) else ",".join(output)
    return tuple(dict.fromkeys(text.lower().replace("-", "").replace(",", " ").split()))


def _resolve_format(
    requested_format: str | None, file_name: str, kinds: tuple[str, ...], flag_prefix: str
) -> str:
    """Returns the image format from the extension of `file_name` or `requested_format`, or ""."""
    requested_format, extension = (
        name.strip().lower().lstrip(".").replace("jpeg", "jpg")
        for name in (requested_format or "", os.path.splitext(file_name)[1])
    )
    if extension and (extension == "json") != (kinds == ("boxes",)):
        raise UsageError(
            f"the output file must end in .json if and only if {flag_prefix}output=boxes, "
            f"got {file_name}."
        )
    if extension in ("", "json"):
        return requested_format
    if requested_format not in ("", extension):
        raise UsageError(
            f"{flag_prefix}format={requested_format} conflicts with {file_name}: "
            f"omit {flag_prefix}format."
        )
    return extension

"""The output kinds of `saljax predict`: their options, rendering and encoding."""

import dataclasses
import json
import math
from pathlib import Path

from PIL import Image

from saljax.fingerprints import hash_matting_params
from saljax.rendering import drawing, framing, objects
from saljax.rendering.style import Style
from saljax_common import hashing, imaging
from saljax_common.errors import PictureError, UsageError
from saljax_common.imaging import DownscaledImage, encoding, memory, provenance
from saljax_common.imaging.provenance import Provenance
from saljax_common.inference.model import Model, Saliency

OUTPUT_KINDS = ("map", "mask", "cutout", "overlay", "thumbnail", "boxes")
_MAX_PRELOADED_PIXELS = 50_000_000  # A preloaded image stays in memory during encoding.
_MEDIA_TYPES = {"png": "image/png", "jpg": "image/jpeg", "webp": "image/webp"}


@dataclasses.dataclass(frozen=True)
class OutputOptions:
    """The outputs to write for each image.

    Attributes:
        kinds: A non-empty subset of `OUTPUT_KINDS`.
        format: `png`, `jpg` or `webp`.
        style: The cutout options. The other kinds use those of its fields that apply to them.

    Raises:
        UsageError: If `kinds` or `format` is invalid.
    """

    kinds: tuple[str, ...] = ("map",)
    format: str = "png"
    style: Style = dataclasses.field(default_factory=Style)

    def __post_init__(self) -> None:
        if not self.kinds or not set(self.kinds) <= set(OUTPUT_KINDS):
            raise UsageError(
                f"output must be one or more of {','.join(OUTPUT_KINDS)}, "
                f"got {','.join(self.kinds)!r}."
            )
        if self.format not in _MEDIA_TYPES:
            raise UsageError(
                f"format must be one of {', '.join(_MEDIA_TYPES)}, got {self.format!r}."
            )

    def get_suffix(self, kind: str) -> str:
        """Returns the file name suffix of the output `kind`, such as `_mask.png`."""
        extension = "json" if kind == "boxes" else self.format
        return f".{extension}" if kind == "map" else f"_{kind}.{extension}"

    def get_media_type(self, kind: str) -> str:
        """Returns the MIME type of the output `kind`, such as `image/png`."""
        return "application/json" if kind == "boxes" else _MEDIA_TYPES[self.format]

    def hash_settings(self, kind: str, model: Model) -> str:
        """Returns a digest of all that determines the output `kind`, except for the input."""
        style = self.style
        settings_by_kind = {"map": None, "cutout": style, "thumbnail": style.canvas}
        selection_settings = style.keep and (style.keep, style.threshold)
        settings = settings_by_kind.get(kind, style.threshold), selection_settings, style.correction
        has_refinement = model.make_refinement_stages is not None
        matting_id = kind == "cutout" and (has_refinement, hash_matting_params())
        return hashing.hash_values(model.fingerprint or model.name, matting_id, kind, settings)

    @property
    def needs_model(self) -> bool:
        """Whether rendering runs a network, and must therefore stay in the main process."""
        return "cutout" in self.kinds or self.style.correction is not None

    def preload_image(self, source: Path | bytes) -> DownscaledImage:
        """Decodes the only image of a job at every resolution that its outputs need.

        Raises:
            PictureError: If `source` cannot be decoded.
        """
        image = imaging.read_downscaled(source)
        needs_pixels = not {"cutout", "overlay", "thumbnail"}.isdisjoint(self.kinds)
        if not needs_pixels or math.prod(image.shape) > _MAX_PRELOADED_PIXELS:
            return image
        full_resolution = imaging.read_full_resolution(source, keep_profile=True)
        return dataclasses.replace(image, full_resolution=full_resolution)

    def encode_output(
        self,
        kind: str,
        image: DownscaledImage,
        saliency: Saliency,
        model: Model | None,
        source_digest: str = "",
        settings_digest: str = "",
    ) -> tuple[bytes, bool]:
        """Renders and encodes one output file, within the memory budget. It is thread-safe.

        Of the source's metadata, only the ICC profile and the resolution are copied.

        Args:
            kind: One of `OUTPUT_KINDS`.
            image: The input, read from a path or bytes. Kinds that need its pixels
                decode it again at full resolution.
            saliency: Its map, float32 [h, w] in [0, 1] at any resolution; 1 is salient.
            model: The model that predicted `saliency`. It may be None if `settings_digest` is set
                and `needs_model` is False.
            source_digest: `provenance.hash_source(image.source)`, if it is already computed.
            settings_digest: `hash_settings(kind, model)`, if it is already computed.

        Returns:
            The file's content, and whether the output contains an object.

        Raises:
            PictureError: If the input cannot be decoded, or the output exceeds a size limit.
        """
        source_digest = source_digest or provenance.hash_source(image.source)
        if model and not settings_digest:
            settings_digest = self.hash_settings(kind, model)
        metadata = Provenance(
            hashing.hash_values(source_digest, settings_digest), True, source_digest
        )
        pixel_count = math.prod(image.shape)
        if kind in ("cutout", "thumbnail"):
            pixel_count += framing.get_max_canvas_pixels(image.shape[::-1], self.style)
        try:
            with memory.reserve_pixels(pixel_count):
                content, has_object = self._encode_output(kind, image, saliency, model, metadata)
                return provenance.sign_content(content), has_object
        except MemoryError as error:
            raise PictureError(f"not enough memory for its {kind}.") from error

    def _encode_output(
        self,
        kind: str,
        image: DownscaledImage,
        saliency: Saliency,
        model: Model | None,
        metadata: Provenance,
    ) -> tuple[bytes, bool]:
        if kind == "boxes":
            saliency = objects.apply_selection(saliency, image, self.style, model)
            boxes = objects.find_boxes(saliency, image.shape, self.style.threshold)
            metadata = metadata._replace(has_object=bool(boxes["objects"]))
            text = json.dumps({"software": metadata.text, **boxes})
            return f"{text}\n".encode(), metadata.has_object
        output, profile, has_object = self.render_output(kind, image, saliency, model)
        metadata = metadata._replace(has_object=has_object)
        return encoding.encode_image(output, self.format, metadata, profile, image.dpi), has_object

    def render_output(
        self, kind: str, image: DownscaledImage, saliency: Saliency, model: Model | None
    ) -> tuple[Image.Image, bytes | None, bool]:
        """Renders one output as an image, without encoding it.

        Args:
            kind: One of `OUTPUT_KINDS`, except `boxes`.
            image: The input, read from any source.
            saliency: Its map, float32 [h, w] in [0, 1] at any resolution; 1 is salient.
            model: The model for crop refinement, or None to skip that step.

        Returns:
            The image in mode L, RGB or RGBA, its ICC profile, and whether it contains an object.

        Raises:
            PictureError: If the input cannot be decoded, or the canvas exceeds the pixel limit.
        """
        style = self.style
        saliency = objects.apply_selection(saliency, image, style, model)
        if kind == "map":
            pixels = imaging.quantize_map(saliency, image.shape)
            return Image.fromarray(pixels), None, bool(pixels.max() >= 128)
        if kind == "mask":
            output = drawing.draw_mask(saliency, image.shape, style.threshold)
            return output, None, output.getbbox() is not None
        source = image.full_resolution or imaging.read_full_resolution(
            image.source, keep_profile=True
        )
        if kind == "thumbnail":
            output = drawing.draw_thumbnail(source, saliency, style.canvas)
            has_object = drawing.has_object(saliency, None)
        elif kind == "overlay":
            output = drawing.draw_overlay(source, saliency, style.threshold)
            has_object = drawing.has_object(saliency, style.threshold)
        else:
            if self.format == "jpg" and style.background is None:
                style = dataclasses.replace(style, background=(255, 255, 255))
            output, has_object = drawing.draw_cutout(source, saliency, style, model)
        return output, source.profile, has_object

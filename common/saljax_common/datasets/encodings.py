"""Mask encodings: which pixel values are salient, decided once for a whole dataset.

One mask cannot tell whether a low value is an object's label, a weak vote or a stray speck. Each
mask is therefore only classified as evidence, and a dataset whose evidence is mixed is refused.
"""

import collections
import enum
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, UInt8
from PIL import Image

from saljax_common.errors import UsageError

Mask = Bool[np.ndarray, "height width"] | Float[np.ndarray, "height width"]
"""A mask in which True is salient; or, if it is soft, float32 in [0, 1], where 1 is salient."""

SALIENT_THRESHOLD = 128
VOID_LABEL = 255
DESCRIPTIONS = {
    "binary": f"values above {SALIENT_THRESHOLD} are salient",
    "labels": f"every label is salient, except 0 and the void label {VOID_LABEL}",
    "soft": "values are used as they are",
    "inverted": "dark values are salient",
}
MASK_ENCODINGS = ("auto", *DESCRIPTIONS)

_JPEG_THRESHOLD = 136  # JPEG compression can raise a value of 128 up to this.
_MAX_NOISE_VALUE = 8
_MAX_LABEL_WITH_VOID = 32
_MAX_LABEL_COUNT = 8
_MIN_UNIT_OBJECT_FRACTION = 0.002  # A smaller area of 1s may be rounding noise in an empty mask.
_MIN_BORDER_COVERAGE = 0.75


class RawMask(NamedTuple):
    """A mask before decoding.

    Attributes:
        pixels: The stored pixel values, uint8 [H, W].
        is_lossy: Whether the file used lossy compression.
        is_color: Whether the file has colored objects, which are 255 in `pixels`.
    """

    pixels: UInt8[np.ndarray, "height width"]
    is_lossy: bool = False
    is_color: bool = False


class MaskKind(enum.Enum):
    """The evidence that one mask gives. Each value completes "the mask ..." in a message."""

    EMPTY = "is empty"
    COLOR = "has colored objects"
    UNIT = "has an object of value 1"
    SPARSE_UNIT = "has a few pixels of value 1"
    WHITE = "has a white object"
    ANTIALIASED = "has a white object with soft edges"
    GRADED = "has a white object and gray regions"
    SPECKLED = "has a white object and a few low values"
    LABELS = "has low-valued labels"
    LABELS_OR_WHITE = "has both low-valued labels and a larger white region"
    SMOOTH_LABEL = "has a gray object with soft edges"
    FILLED = "has labels, but no 0 for the background"
    FAINT = f"is soft, and does not exceed {SALIENT_THRESHOLD}"
    NOISE = "has only faint noise"


_BRIGHT_KINDS = (MaskKind.WHITE, MaskKind.ANTIALIASED, MaskKind.GRADED, MaskKind.SPECKLED)
_DIM_KINDS = (MaskKind.SMOOTH_LABEL, MaskKind.FILLED, MaskKind.FAINT)
_NON_LABEL_KINDS = frozenset(
    {MaskKind.ANTIALIASED, MaskKind.GRADED, MaskKind.FAINT, MaskKind.NOISE}
)


class MaskDecoder(NamedTuple):
    """Decodes the masks of one dataset.

    Attributes:
        encoding: A key of `DESCRIPTIONS`.
        rejected_kinds: The kinds of mask that contradict an inferred encoding.
        evidence: A mask from which it was inferred, and that mask's kind, for messages.
        white_point: The value of a salient pixel: 255, or 1 in a dataset of only 0 and 1. None
            is for a mask without a dataset, whose own values decide.
    """

    encoding: str
    rejected_kinds: frozenset[MaskKind] = frozenset()
    evidence: str = ""
    white_point: int | None = None

    def decode_mask(self, raw_mask: RawMask, name: str) -> Mask:
        """Decodes one mask.

        Args:
            raw_mask: The stored pixel values.
            name: Identifies the mask in a message.

        Returns:
            Bool [H, W], where True is salient; or float32 in [0, 1] for the encoding "soft".

        Raises:
            UsageError: If the mask contradicts an inferred encoding.
        """
        white_point = self.white_point or (255 if raw_mask.pixels.max() > 1 else 1)
        if self.encoding == "soft":
            return np.minimum(raw_mask.pixels / np.float32(white_point), 1)
        if self.encoding == "labels":
            mask = _decode_labels(raw_mask)
        else:
            mask = raw_mask.pixels > (SALIENT_THRESHOLD if white_point > 1 else 0)
        # Most binary masks have few nonzero pixels outside the object, and need no classification.
        if self.rejected_kinds and (
            self.encoding != "binary"
            or np.count_nonzero(raw_mask.pixels) > 1.5 * np.count_nonzero(mask)
        ):
            self.check_kind(classify_mask(raw_mask), name)
        return ~mask if self.encoding == "inverted" else mask

    def check_kind(self, kind: MaskKind, name: str) -> None:
        """Raises `UsageError` if the mask `name`, of `kind`, contradicts the inferred encoding."""
        if kind in self.rejected_kinds:
            raise _make_error(f"The masks are mixed: {name} {kind.value}, but {self.evidence}")


def make_decoder(encoding: str, named_masks: Iterable[tuple[str, RawMask]]) -> MaskDecoder:
    """Returns the decoder of a stated encoding, which rejects no mask.

    Args:
        encoding: A key of `DESCRIPTIONS`.
        named_masks: A sample of the dataset's non-empty masks, which shows whether they are 0/1.
    """
    is_8_bit = any(raw_mask.pixels.max() > 1 for _, raw_mask in named_masks)
    return MaskDecoder(encoding, white_point=255 if is_8_bit else 1)


def infer_decoder(named_masks: Iterable[tuple[str, RawMask]]) -> MaskDecoder:
    """Decides the encoding of a dataset.

    Args:
        named_masks: The name and the pixel values of each mask in a sample of the dataset.

    Returns:
        A decoder for "binary" or "labels", which rejects the masks that contradict it.

    Raises:
        UsageError: If the evidence is mixed or unclear, or the masks seem to be inverted.
    """
    counts: collections.Counter[MaskKind] = collections.Counter()
    names: dict[MaskKind, str] = {}
    border_names, object_count = [], 0
    for name, raw_mask in named_masks:
        counts[kind := classify_mask(raw_mask)] += 1
        names.setdefault(kind, name)
        if kind in (*_BRIGHT_KINDS, MaskKind.UNIT) and not (mask := binarize_mask(raw_mask)).all():
            object_count += 1
            if get_border(mask).mean() > _MIN_BORDER_COVERAGE:
                border_names.append(name)
    if border_names and 2 * len(border_names) > object_count - (len(border_names) > 1):
        raise UsageError(
            f"{len(border_names)} of {object_count} sampled masks cover the image's border, such "
            f"as {border_names[0]}. If the objects are black on white, pass "
            "--mask_encoding=inverted; if they are white, pass --mask_encoding=binary (in Python, "
            "mask_encoding=...)."
        )
    decoder = _choose_decoder(counts, names)
    for kind, name in names.items():
        decoder.check_kind(kind, name)
    return decoder


def _choose_decoder(
    counts: collections.Counter[MaskKind], names: dict[MaskKind, str]
) -> MaskDecoder:
    """Returns the decoder that the strongest evidence calls for, whatever contradicts it."""

    def describe_first(*kinds: MaskKind) -> str:
        return next((f"{names[kind]} {kind.value}" for kind in kinds if counts[kind]), "")

    def make_binary_decoder() -> MaskDecoder:
        bright_count = sum(counts[kind] for kind in _BRIGHT_KINDS)
        # Where gray levels count annotators' votes, a mask with only low values has no object.
        has_votes = counts[MaskKind.GRADED] >= max(bright_count / 4, counts[MaskKind.LABELS], 1)
        rejected_kinds = set() if has_votes else {MaskKind.LABELS, MaskKind.UNIT}
        if sum(counts[kind] for kind in _DIM_KINDS) > bright_count:
            rejected_kinds.update(_DIM_KINDS)
        evidence = describe_first(*_BRIGHT_KINDS) or "the sampled masks are empty"
        return MaskDecoder("binary", frozenset(rejected_kinds), evidence, 255)

    kinds = counts.keys() - {MaskKind.EMPTY, MaskKind.COLOR, MaskKind.SPARSE_UNIT}
    if kinds == {MaskKind.UNIT, MaskKind.WHITE}:  # Objects are 1 in some files, and 255 in others.
        return MaskDecoder("labels", _NON_LABEL_KINDS, describe_first(MaskKind.UNIT))
    if describe_first(MaskKind.WHITE, MaskKind.ANTIALIASED, MaskKind.GRADED):
        return make_binary_decoder()
    if evidence := describe_first(MaskKind.LABELS, MaskKind.SMOOTH_LABEL):
        return MaskDecoder("labels", _NON_LABEL_KINDS | {MaskKind.WHITE}, evidence)
    if counts[MaskKind.SPECKLED]:
        return make_binary_decoder()
    if evidence := describe_first(MaskKind.UNIT, MaskKind.COLOR, MaskKind.SPARSE_UNIT):
        return MaskDecoder("labels", _NON_LABEL_KINDS, evidence)
    if evidence := describe_first(MaskKind.LABELS_OR_WHITE, *_DIM_KINDS):
        raise _make_error(f"The masks are ambiguous: {evidence}")
    return make_binary_decoder()


def _make_error(problem: str) -> UsageError:
    choices = "; ".join(f"{name} if {text}" for name, text in DESCRIPTIONS.items())
    return UsageError(f"{problem}. Pass --mask_encoding (in Python, mask_encoding=): {choices}.")


def classify_mask(raw_mask: RawMask) -> MaskKind:
    """Returns the evidence that `raw_mask` gives about its dataset's encoding."""
    pixels, histogram = raw_mask.pixels, _compute_histogram(raw_mask)
    max_value = int(np.flatnonzero(histogram)[-1])
    if not max_value:
        return MaskKind.EMPTY
    if raw_mask.is_color:
        return MaskKind.COLOR
    if max_value == 1:
        is_large = histogram[1] > _MIN_UNIT_OBJECT_FRACTION * pixels.size
        is_object = is_large and _is_piecewise_constant(pixels, pixels > 0)
        return MaskKind.UNIT if is_object else MaskKind.SPARSE_UNIT
    is_compressed_gray = (
        raw_mask.is_lossy and 0 < _find_dominant_value(histogram) <= _JPEG_THRESHOLD
    )
    if max_value > SALIENT_THRESHOLD and not is_compressed_gray:
        return _classify_bright_mask(raw_mask, histogram)
    if _has_many_values(raw_mask, histogram):
        if _find_dominant_value(histogram) and histogram[0]:
            return MaskKind.LABELS if raw_mask.is_lossy else MaskKind.SMOOTH_LABEL
        gradients = np.abs(np.diff(pixels.astype(np.int16)))
        if 2 * np.sum(gradients > max(1, max_value / 8)) <= np.sum(gradients > 0):  # A smooth ramp.
            return MaskKind.FAINT
    if not _is_piecewise_constant(pixels, pixels > 0):
        return MaskKind.FAINT if max_value > _MAX_NOISE_VALUE else MaskKind.NOISE
    return MaskKind.LABELS if histogram[0] else MaskKind.FILLED


def _classify_bright_mask(raw_mask: RawMask, histogram: np.ndarray) -> MaskKind:
    pixels, label_limit = raw_mask.pixels, _MAX_LABEL_WITH_VOID + 1
    if not histogram[label_limit:VOID_LABEL].any():
        label_ratio = histogram[1:label_limit].sum() / histogram[VOID_LABEL]
        if not label_ratio:
            return MaskKind.WHITE
        if not histogram[0]:
            return MaskKind.ANTIALIASED
        if label_ratio < 0.25:
            return MaskKind.SPECKLED
        if not _has_void(raw_mask, histogram):
            return MaskKind.ANTIALIASED
        return MaskKind.LABELS if label_ratio >= 1 else MaskKind.LABELS_OR_WHITE
    if np.count_nonzero(histogram) <= 2 * _MAX_LABEL_COUNT:
        is_graded = histogram[label_limit:224].any()
    else:  # Antialiased edges are too thin to survive an erosion.
        gray = (pixels >= label_limit) & (pixels < 224)
        gray = (
            gray[1:-1, 1:-1] & gray[:-2, 1:-1] & gray[2:, 1:-1] & gray[1:-1, :-2] & gray[1:-1, 2:]
        )
        is_graded = 50 * np.count_nonzero(gray) > histogram[label_limit:].sum()
    return MaskKind.GRADED if is_graded else MaskKind.ANTIALIASED


def binarize_mask(raw_mask: RawMask) -> Bool[np.ndarray, "height width"]:
    """Returns where `raw_mask` is above 128, or is 1 if it holds only 0 and 1."""
    return raw_mask.pixels > (SALIENT_THRESHOLD if raw_mask.pixels.max() > 1 else 0)


def _decode_labels(raw_mask: RawMask) -> Mask:
    pixels, histogram = raw_mask.pixels, _compute_histogram(raw_mask)
    if _has_void(raw_mask, histogram):
        return (pixels > 0) & (pixels < VOID_LABEL)
    # Antialiasing and compression surround a single label with lower values.
    has_soft_edges = _has_many_values(raw_mask, histogram) and (
        raw_mask.is_lossy or not _is_piecewise_constant(pixels, _find_low_values(pixels))
    )
    return pixels > (_find_dominant_value(histogram) // 2 if has_soft_edges else 0)


def get_border(mask: np.ndarray) -> np.ndarray:
    """Returns the pixels in the first and last rows and columns of `mask` [H, W]."""
    return np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]])


def _compute_histogram(raw_mask: RawMask) -> np.ndarray:
    return np.array(Image.fromarray(raw_mask.pixels).histogram())


def _has_many_values(raw_mask: RawMask, histogram: np.ndarray) -> bool:
    values = np.flatnonzero(histogram)
    return (values[-1] if raw_mask.is_lossy else len(values)) > _MAX_LABEL_COUNT


def _find_low_values(pixels: np.ndarray) -> np.ndarray:
    return (pixels > 0) & (pixels <= pixels.max() // 2)


def _find_dominant_value(histogram: np.ndarray) -> int:
    """Returns the value of most foreground pixels, allowing for edges and JPEG noise, or 0."""
    max_value = int(np.flatnonzero(histogram)[-1])
    mode = max_value // 2 + 1 + int(histogram[max_value // 2 + 1 :].argmax())
    near_mode_count = histogram[mode - mode // 8 : mode + mode // 8 + 1].sum()
    return mode if near_mode_count > 0.7 * histogram[max_value // 4 + 1 :].sum() else 0


def _has_void(raw_mask: RawMask, histogram: np.ndarray) -> bool:
    """Returns whether 255 occurs beside flat regions of other labels, rather than soft edges."""
    pixels = raw_mask.pixels
    if raw_mask.is_lossy or not (histogram[VOID_LABEL] and histogram[1:VOID_LABEL].any()):
        return False
    return _is_piecewise_constant(pixels, (pixels > 0) & (pixels < VOID_LABEL))


def _is_piecewise_constant(pixels: np.ndarray, region: np.ndarray) -> bool:
    """Returns whether over 60% of `region` equals its left neighbor, which noise does not."""
    equals_left = pixels[:, 1:] == pixels[:, :-1]
    return bool(5 * np.count_nonzero(equals_left & region[:, 1:]) > 3 * np.count_nonzero(region))

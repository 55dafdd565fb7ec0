"""Morphology and connected components of binary masks that are packed into 64-bit words.

A bitmap is uint64 [H + 2, W // 64 + 1]. Its first and last rows, and at least one bit after each
row, are padding. A position is the index of a bit, so the pixel (y, x) has the position
`(y + 1) * stride + x`, and the padding separates the rows.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, UInt8, UInt64

from saljax_common.runtime.kernels import compile_kernel

Bitmap = UInt64[np.ndarray, "rows words"]

_ONE, _LAST_BIT = np.uint64(1), np.uint64(63)


class Components(NamedTuple):
    """Holds the connected components of a bitmap, as horizontal runs in raster order.

    Attributes:
        starts: The position of each run's first pixel.
        stops: The position after each run's last pixel.
        labels: The index of each run's component. Components are in raster order too.
        first_positions: The position of each component's first pixel.
        areas: The number of pixels in each component.
        boxes: Each component's top, left, bottom and right, in pixels; the last two are exclusive.
    """

    starts: Int[np.ndarray, " runs"]
    stops: Int[np.ndarray, " runs"]
    labels: Int[np.ndarray, " runs"]
    first_positions: Int[np.ndarray, " components"]
    areas: Int[np.ndarray, " components"]
    boxes: Int[np.ndarray, "components 4"]


def pack_mask(mask: Bool[np.ndarray, "h w"]) -> Bitmap:
    """Returns the bitmap of `mask`, with zeros as padding."""
    height, width = mask.shape
    packed = np.zeros((height + 2, 8 * (width // 64 + 1)), np.uint8)
    packed[1:-1, : (width + 7) // 8] = np.packbits(mask, axis=1, bitorder="little")
    return packed.view("<u8")


def unpack_bitmap(bitmap: Bitmap) -> UInt8[np.ndarray, " positions"]:
    """Returns the bit at each position of `bitmap`, including the padding."""
    return np.unpackbits(bitmap.view(np.uint8), bitorder="little")


def make_full_bitmap(shape: tuple[int, ...]) -> Bitmap:
    """Returns the bitmap in which every pixel of an image of `shape` (height, width) is set."""
    return pack_mask(np.ones((1, shape[1]), bool)).repeat([1, shape[0], 1], axis=0)


def get_stride(bitmap: Bitmap) -> int:
    """Returns the number of positions in a row of `bitmap`."""
    return 64 * bitmap.shape[1]


def count_pixels(bitmap: Bitmap) -> int:
    """Returns the number of set bits in `bitmap`."""
    return int(np.bitwise_count(bitmap).sum(dtype=np.uint32))


def dilate_bitmap(bitmap: Bitmap, full: Bitmap, half_widths: Sequence[int]) -> Bitmap:
    """Dilates a bitmap with a symmetric structuring element.

    Args:
        bitmap: A bitmap with zeros as padding.
        full: The result of `make_full_bitmap` for its image.
        half_widths: The element's half-width in its center row, and then in each row further from
            it. They do not increase: (1, 0) is a cross, and (1, 1) is a 3 × 3 square.

    Returns:
        The dilated bitmap, with zeros as padding.
    """
    words = _dilate_words(bitmap.ravel(), full.ravel(), full.shape[1], np.array(half_widths))
    return words.reshape(bitmap.shape)


def erode_with_square(bitmap: Bitmap, radius: int) -> Bitmap:
    """Erodes `bitmap`, whose padding is zero, with a square of half-width `radius`.

    Pixels outside the image count as unset. Each step triples the square's size.
    """
    steps: list[int] = []
    while (reached := sum(steps)) < radius:
        steps.append(min(2 * reached + 1, radius - reached))
    shifts = np.array([*steps, *(step * get_stride(bitmap) for step in steps)])
    return _erode_words(bitmap.ravel(), shifts).reshape(bitmap.shape)


def find_components(bitmap: Bitmap, connects_diagonals: bool) -> Components:
    """Finds the connected components of a bitmap.

    Args:
        bitmap: A bitmap with zeros as padding.
        connects_diagonals: Whether a pixel has eight neighbors rather than four.
    """
    starts, stops = _find_runs(bitmap.ravel())
    stride = get_stride(bitmap)
    labels, table = _label_runs(starts, stops, stride, int(connects_diagonals))
    return Components(starts, stops, labels, table[:, 0], table[:, 1], table[:, 2:])


@compile_kernel
def _dilate_words(
    words: np.ndarray, full: np.ndarray, row_length: int, half_widths: np.ndarray
) -> np.ndarray:
    count = len(words)
    output = np.zeros(count, np.uint64)
    # The words, dilated horizontally by `half_width`, between two zero words.
    widened, spare = np.zeros(count + 2, np.uint64), np.zeros(count + 2, np.uint64)
    for index in range(count):
        widened[index + 1] = words[index]
    half_width = 0
    for distance in range(len(half_widths) - 1, -1, -1):
        while half_width < half_widths[distance]:
            for index in range(count):
                word = widened[index + 1]
                carries = (widened[index] >> _LAST_BIT) | (widened[index + 2] << _LAST_BIT)
                spare[index + 1] = word | ((word << _ONE) | (word >> _ONE) | carries) & full[index]
            widened, spare, half_width = spare, widened, half_width + 1
        offset = min(distance * row_length, count)
        lower_output, lower_words = output[offset:], widened[offset + 1 :]
        for index in range(count - offset):
            output[index] |= lower_words[index]
        for index in range(count - offset):
            lower_output[index] |= widened[index + 1]
    for index in range(count):
        output[index] &= full[index]
    return output


@compile_kernel
def _erode_words(words: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """For each of `shifts` in turn, keeps the bits that have set bits that far before and after."""
    count, margin = len(words), 1
    for shift in shifts:
        margin = max(margin, shift // 64 + 1)
    source, target = (
        np.zeros(count + 2 * margin, np.uint64),
        np.zeros(count + 2 * margin, np.uint64),
    )
    center = source[margin:]
    for index in range(count):
        center[index] = words[index]
    for shift in shifts:
        bits = np.uint64(shift % 64)
        before, after = source[margin - shift // 64 - 1 :], source[margin + shift // 64 :]
        center, output = source[margin:], target[margin:]
        for index in range(count):  # A shift by 64 is undefined, so each carry takes two shifts.
            earlier = (before[index + 1] << bits) | (before[index] >> _ONE >> (_LAST_BIT - bits))
            later = (after[index] >> bits) | (after[index + 1] << _ONE << (_LAST_BIT - bits))
            output[index] = center[index] & earlier & later
        source, target = target, source
    return source[margin : margin + count]


@compile_kernel
def _find_runs(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the start and stop positions of the runs of set bits."""
    count = 0
    for should_store in (False, True):  # The first pass only counts.
        positions, count, carry = np.empty((2, count // 2), np.int64), 0, np.uint64(0)
        for index in range(len(words)):
            word = words[index]
            transitions, carry = word ^ ((word << _ONE) | carry), word >> _LAST_BIT
            while transitions:
                remaining = transitions & (transitions - _ONE)
                if should_store:
                    bit = math.frexp(float(transitions ^ remaining))[1] - 1
                    positions[count % 2, count // 2] = 64 * index + bit
                transitions, count = remaining, count + 1
    return positions[0], positions[1]


@compile_kernel
def _label_runs(
    starts: np.ndarray, stops: np.ndarray, stride: int, reach: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each run's label, and each component's first position, area and box, by union-find.

    Runs in adjacent rows are connected if they overlap after one is widened by `reach` pixels.
    """
    parents, first_above = np.empty(len(starts), np.int64), 0
    for run in range(len(starts)):
        parents[run] = root = run
        while stops[first_above] + stride + reach <= starts[run]:
            first_above += 1
        above = first_above
        while above < run and starts[above] + stride < stops[run] + reach:
            other = above
            while parents[other] != other:
                parents[other] = parents[parents[other]]
                other = parents[other]
            parents[max(root, other)] = min(root, other)
            root, above = min(root, other), above + 1
    labels, table, count = parents, np.empty((len(starts), 6), np.int64), 0
    for run in range(len(starts)):  # A parent precedes its children, so it already has its label.
        y, left = starts[run] // stride - 1, starts[run] % stride
        length = stops[run] - starts[run]
        if parents[run] == run:
            labels[run], row, count = count, table[count], count + 1
            row[0], row[1], row[2], row[3], row[5] = starts[run], 0, y, left, 0
        else:
            labels[run] = labels[parents[run]]
        row = table[labels[run]]
        row[1] += length
        row[3], row[4], row[5] = min(row[3], left), y + 1, max(row[5], left + length)
    return labels, table[:count]

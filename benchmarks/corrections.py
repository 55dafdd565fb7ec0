"""Measures how well a box or strokes select one of two overlapping objects, and how fast.

--data is the directory that holds the complete DUTS-TR. The settings were tuned on --half=0.
"""

import collections
import itertools
from collections.abc import Iterator

import numpy as np
from PIL import Image

import saljax
from benchmarks import overlapping_objects
from benchmarks.inputs import make_parser
from benchmarks.overlapping_objects import Composite, draw_box, draw_hints
from benchmarks.timing import measure_min_seconds


def _generate_prompts(
    composite: Composite, rng: np.random.Generator
) -> Iterator[tuple[str, dict, np.ndarray]]:
    """Yields the name, the arguments and the expected mask of each correction."""
    for target, other in (composite.masks, composite.masks[::-1]):
        yield "box", {"box": draw_box(target, rng)}, target
        yield "keep and erase strokes", {"hints": draw_hints(target, other, rng)}, target
        yield "erase stroke", {"hints": draw_hints(None, other, rng)}, target


def _print_accuracy(composites: Iterator[Composite]) -> None:
    rng, ious = np.random.default_rng(0), collections.defaultdict(list)
    for composite in composites:
        for name, arguments, target in _generate_prompts(composite, rng):
            mask = saljax.correct(composite.rgb, **arguments) > 0.5
            iou = np.count_nonzero(mask & target) / np.count_nonzero(mask | target)
            ious[name].append(iou)
    for name, values in ious.items():
        print(
            f"{name}: mean IoU {np.mean(values):.3f}, median {np.median(values):.3f}, "
            f"{np.mean(np.greater_equal(values, 0.92)):.0%} of {len(values)} reach 0.92"
        )


def _print_latency(composite: Composite) -> None:
    size, rng = (1155, 866), np.random.default_rng(0)
    rgb = np.asarray(Image.fromarray(composite.rgb).resize(size))
    box = np.multiply(draw_box(composite.masks[0], rng), size[0] / overlapping_objects.SIZE[0])
    hints = draw_hints(*composite.masks, rng).resize(size)
    saljax.cutout(rgb, box=draw_box(composite.masks[1], rng))
    for function, (name, prompt) in itertools.product(
        (saljax.correct, saljax.cutout), {"box": box, "hints": hints}.items()
    ):
        seconds = measure_min_seconds(lambda: function(rgb, **{name: prompt}))  # noqa: B023
        print(f"second {function.__name__}({name}=) at 1 megapixel: {seconds:.3f} s")


def main() -> None:
    """Runs the benchmark."""
    parser = make_parser(__doc__)
    parser.add_argument("--half", type=int, default=1, help="the half of the validation objects")
    parser.add_argument("--count", type=int, default=100, help="the number of composites, or 0")
    args = parser.parse_args()
    paths = overlapping_objects.list_validation_images(args.data / "DUTS-TR", args.half)
    samples = overlapping_objects.read_samples(paths)
    composites = overlapping_objects.generate_composites(samples, seed=args.half)
    _print_latency(next(composites))
    _print_accuracy(itertools.islice(composites, args.count))


if __name__ == "__main__":
    main()

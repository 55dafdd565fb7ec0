"""Measures each model's accuracy on small, blurred, noisy, compressed, dark and cropped images.

Each map is resized to the clean image's mask and thresholded at 0.5. A black map has no pixel
that reaches the threshold. For model selection, pass --split to use a workdir's validation images.
"""

import io
import itertools
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter, ImageOps

import saljax
from benchmarks.inputs import make_parser


def _resize_to_fit(image: Image.Image, size: int) -> Image.Image:
    return ImageOps.contain(image, (size, size), Image.Resampling.LANCZOS)


def _add_noise(image: Image.Image) -> Image.Image:
    noise = np.random.default_rng(0).normal(0, 25, (image.height, image.width, 3))
    return Image.fromarray((np.asarray(image) + noise).clip(0, 255).round().astype(np.uint8))


def _compress_jpeg(image: Image.Image) -> Image.Image:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=10)
    return Image.open(buffer)


CLOSE_UP = "close-up"
"""Crops to the mask's bounding box, so that the object touches all four borders."""
CONDITIONS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "clean": lambda image: image,
    "64 pixels": partial(_resize_to_fit, size=64),
    "32 pixels": partial(_resize_to_fit, size=32),
    "blur, σ = 5": lambda image: image.filter(ImageFilter.GaussianBlur(5)),
    "noise, σ = 25": _add_noise,
    "JPEG, quality 10": _compress_jpeg,
    "a fifth as bright": lambda image: image.point(lambda value: value // 5),
    CLOSE_UP: lambda image: image,
}


def _read_example(
    dataset: saljax.Dataset, index: int, condition: str
) -> tuple[Image.Image, np.ndarray]:
    """Returns an image under `condition`, and its boolean ground truth."""
    image = Image.open(dataset.image(index)).convert("RGB")
    mask = Image.fromarray(dataset.mask(index))
    if condition == CLOSE_UP:
        image, mask = image.crop(mask.getbbox()), mask.crop(mask.getbbox())
    return CONDITIONS[condition](image), np.asarray(mask)


def _evaluate_condition(
    model: saljax.Model, dataset: saljax.Dataset, indices: list[int], condition: str
) -> np.ndarray:
    """Returns the mean IoU, the fraction of black maps and the mean MAE under `condition`."""
    examples, copies = itertools.tee(_read_example(dataset, index, condition) for index in indices)
    rows = []
    for (_, mask), saliency in zip(examples, model.map(image for image, _ in copies), strict=True):
        resized_map = Image.fromarray(saliency).resize(mask.shape[::-1], Image.Resampling.BILINEAR)
        saliency = np.asarray(resized_map)
        predicted_mask = saliency >= 0.5
        iou = (predicted_mask & mask).sum() / max((predicted_mask | mask).sum(), 1)
        rows.append([iou, not predicted_mask.any(), saljax.mae(saliency, mask)])
    return np.mean(rows, axis=0)


def main() -> None:
    """Runs the benchmark, and prints a Markdown table."""
    parser = make_parser(__doc__)
    parser.add_argument("--dataset", default="ECSSD", help="a subdirectory of --data")
    parser.add_argument("--models", default="deepshallow-vit,deepshallow-resnet18,bsfe")
    parser.add_argument("--split", type=Path, help="a workdir's split.json")
    parser.add_argument("--every", type=int, default=1, help="use every Nth image")
    parser.add_argument("--only", nargs="+", choices=CONDITIONS, default=CONDITIONS)
    args = parser.parse_args()
    dataset = saljax.open_dataset(args.data / args.dataset)
    ids = set(json.loads(args.split.read_text())["validation"] if args.split else dataset.ids)
    indices = [index for index, image_id in enumerate(dataset.ids) if image_id in ids][
        :: args.every
    ]
    print(f"| Model | {len(indices)} images | IoU | Black maps | MAE |\n|---|---|--:|--:|--:|")
    for name in args.models.split(","):
        model = saljax.load(name)
        for condition in args.only:
            iou, black_fraction, mae = _evaluate_condition(model, dataset, indices, condition)
            cells = f"{iou:.3f} | {black_fraction:.1%} | {mae:.4f}"
            print(f"| `{name}` | {condition} | {cells} |", flush=True)


if __name__ == "__main__":
    main()

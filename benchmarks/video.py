"""Measures the flicker and the accuracy of video maps on clips with known motion, and their speed.

--data is the directory that holds the complete DUTS-TR. The settings were tuned on --half=0.
"""

import io
import itertools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageOps

import saljax
from benchmarks import overlapping_objects
from benchmarks.inputs import make_parser
from saljax.rendering.style import Style
from saljax.video.stabilization import MapStabilizer
from saljax_common import imaging

_FRAME_RATE, _FRAME_COUNT = 25, 30
_SIZE = (640, 360)


def _get_camera_transform(index: int, motion: np.ndarray) -> np.ndarray:
    """Returns the 3 × 3 matrix from frame `index`'s pixels to the scene's, in (x, y) order."""
    angle, scale = 0.003 * motion[0] * index, 0.85 * np.exp(0.003 * motion[1] * index)
    linear = scale * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    center = np.divide(_SIZE, 2)
    shift = center - linear @ center + 25 * np.sin(0.2 * motion[2:4] * index)
    return np.vstack([np.column_stack([linear, shift]), [0, 0, 1]])


def _transform_image(image: Image.Image, matrix: np.ndarray) -> Image.Image:
    coefficients = matrix[:2].ravel().tolist()
    return image.transform(_SIZE, Image.Transform.AFFINE, coefficients, Image.Resampling.BILINEAR)


def generate_frames(
    scene: Image.Image, mask: Image.Image, rng: np.random.Generator, backdrop: Image.Image | None
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yields each frame's pixels, true mask and transform, with sensor noise and compression.

    Without a `backdrop`, the camera moves over `scene`. With one, the object moves in front of it.
    """
    scene, mask = (image.resize(_SIZE, Image.Resampling.BICUBIC) for image in (scene, mask))
    motion, backdrop_motion = rng.uniform(-1, 1, (2, 4))
    backdrop = backdrop and ImageOps.fit(backdrop, _SIZE)
    for index in range(_FRAME_COUNT):
        matrix = _get_camera_transform(index, motion)
        frame, frame_mask = _transform_image(scene, matrix), _transform_image(mask, matrix)
        if backdrop:
            background = _transform_image(backdrop, _get_camera_transform(index, backdrop_motion))
            frame = Image.composite(frame, background, frame_mask)
        noise = 4 * rng.standard_normal((*_SIZE[::-1], 1), np.float32)
        buffer = io.BytesIO()
        Image.fromarray((frame + noise).clip(0, 255).astype(np.uint8)).save(buffer, "JPEG")
        yield imaging.read_rgb(buffer), np.asarray(frame_mask) > 127, matrix


def generate_clips(data_directory: Path, half: int) -> Iterator[list[tuple[np.ndarray, ...]]]:
    """Yields clips of validation images, alternating a moving camera and a moving object."""
    paths = overlapping_objects.list_validation_images(data_directory / "DUTS-TR", half)
    samples, rng = overlapping_objects.read_samples(paths), np.random.default_rng(half)
    backdrops = [sample.background for sample in samples if min(sample.background.size) > 110]
    for index, path in enumerate(rng.permutation(np.array(paths))):
        mask = Image.open(path.parents[1] / "masks" / f"{path.stem}.png").convert("L")
        backdrop = backdrops[rng.integers(len(backdrops))] if index % 2 else None
        yield list(generate_frames(Image.open(path).convert("RGB"), mask, rng, backdrop))


def score_maps(maps: list[np.ndarray], clip: list[tuple[np.ndarray, ...]]) -> tuple[float, float]:
    """Returns the mean difference of consecutive maps, aligned by the true motion, and the IoU."""
    images = [Image.fromarray(imaging.resize_image(saliency, _SIZE[::-1])) for saliency in maps]
    errors, ious = [], []
    for image, (_, mask, _) in zip(images, clip, strict=True):
        is_object = np.asarray(image) > 0.5
        ious.append(np.count_nonzero(is_object & mask) / np.count_nonzero(is_object | mask))
    pairs = zip(itertools.pairwise(images), itertools.pairwise(clip), strict=True)
    for (previous, current), (previous_frame, frame) in pairs:
        aligned = _transform_image(previous, np.linalg.inv(previous_frame[2]) @ frame[2])
        errors.append(np.abs(np.subtract(aligned, current))[12:-12, 12:-12].mean())
    return float(np.mean(errors)), float(np.mean(ious))


def stabilize_maps(maps: list[np.ndarray], clip: list[tuple[np.ndarray, ...]]) -> list[np.ndarray]:
    """Returns the filtered `maps` of `clip`."""
    stabilizer = MapStabilizer(Style(), _SIZE[::-1])
    return [
        stabilizer.filter_map(frame[0], saliency, index / _FRAME_RATE)
        for index, (frame, saliency) in enumerate(zip(clip, maps, strict=True))
    ]


def _print_flicker(clips: Iterator[list[tuple[np.ndarray, ...]]]) -> None:
    model, scores = saljax.load(), []
    for clip in clips:
        maps = [model.compute_state(frame[0])["saliency"] for frame in clip]
        scores.append([score_maps(maps, clip), score_maps(stabilize_maps(maps, clip), clip)])
    for name, (error, iou) in zip(("independent", "filtered"), np.mean(scores, 0), strict=True):
        print(f"{name}: frame-to-frame error {error:.5f}, IoU {iou:.4f}")
    ratios = np.array(scores)[:, 1, 0] / np.array(scores)[:, 0, 0]
    print(f"median error ratio of a clip: {np.median(ratios):.2f}")


def _print_frame_rate(clip: list[tuple[np.ndarray, ...]], precisions: list[str]) -> None:
    frames = [*clip, *clip[::-1]] * 2
    with tempfile.TemporaryDirectory() as directory:
        source, target = Path(directory, "clip.mp4"), Path(directory, "maps.mp4")
        with av.open(source, "w") as container:
            stream = container.add_stream("libx264", _FRAME_RATE, {"preset": "veryfast"})
            stream.cctx.width, stream.cctx.height = 1280, 720
            for rgb, *_ in frames:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(rgb)))
            container.mux(stream.encode())
        for precision in precisions:
            model = saljax.load(precision=precision)
            saljax.predict_video(source, target, model)  # Compiles the network and the kernels.
            start_time = time.perf_counter()
            saljax.predict_video(source, target, model)
            frame_rate = len(frames) / (time.perf_counter() - start_time)
            print(f"720p maps in {precision}: {frame_rate:.1f} frames a second")


def main() -> None:
    """Runs the benchmark."""
    parser = make_parser(__doc__)
    parser.add_argument("--half", type=int, default=1, help="the half of the validation images")
    parser.add_argument("--count", type=int, default=20, help="the number of clips for flicker")
    parser.add_argument("--precisions", default="bfloat16,float32", help="for the frame rate")
    args = parser.parse_args()
    clips = generate_clips(args.data, args.half)
    speed_clip = next(clips)
    if args.precisions:
        _print_frame_rate(speed_clip, args.precisions.split(","))
    if args.count:
        _print_flicker(itertools.islice(clips, args.count))


if __name__ == "__main__":
    main()

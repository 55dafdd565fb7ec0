"""Times the exported default model and U²-Netp in ONNX Runtime, from pixels to a full-size map.

python -m benchmarks.onnx --u2netp=u2netp.onnx
"""

import argparse
import functools
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image
from skimage import data

import saljax
from benchmarks.timing import measure_min_seconds
from saljax_common import imaging

_IMAGENET_MEAN = 0.485, 0.456, 0.406
_IMAGENET_STD = 0.229, 0.224, 0.225


def _predict_saljax(session: onnxruntime.InferenceSession, rgb: np.ndarray) -> np.ndarray:
    return session.run(None, {"images": rgb[None] / np.float32(255)})[0][0]


def _predict_u2netp(session: onnxruntime.InferenceSession, rgb: np.ndarray) -> np.ndarray:
    """Resizes the image and the map with Pillow, because U²-Netp's input is 320 × 320."""
    image = (imaging.resize_image(rgb, (320, 320)) / 255 - _IMAGENET_MEAN) / _IMAGENET_STD
    batch = image.transpose(2, 0, 1)[None].astype(np.float32)
    saliency = session.run(None, {session.get_inputs()[0].name: batch})[0][0, 0]
    height, width = rgb.shape[:2]
    return np.asarray(Image.fromarray(saliency).resize((width, height), Image.Resampling.BILINEAR))


def main() -> None:
    """Runs the benchmark, and prints a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--u2netp", type=Path, required=True, help="the file that rembg downloads")
    parser.add_argument("--model", type=Path, help="a model.onnx; by default, one is exported")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = args.threads
    with tempfile.TemporaryDirectory() as export_directory:
        if not args.model:
            saljax.export("shipped:deepshallow-vit", export_directory, format="onnx")
        models = [
            ("saljax", args.model or Path(export_directory, "model.onnx"), _predict_saljax),
            ("U²-Netp", args.u2netp, _predict_u2netp),
        ]
        print("| In ONNX Runtime | File size | Load time | 400 × 300 | 12 megapixels |")
        print("|---|--:|--:|--:|--:|")
        for name, path, predict_map in models:
            start_time = time.perf_counter()
            session = onnxruntime.InferenceSession(path, session_options)
            load_seconds = time.perf_counter() - start_time
            cells = [f"{path.stat().st_size / 1e6:.0f} MB", f"{load_seconds:.2f} s"]
            for shape in ((300, 400), (3000, 4000)):
                rgb = imaging.resize_image(data.chelsea(), shape)
                seconds = measure_min_seconds(functools.partial(predict_map, session, rgb), 5)
                cells.append(f"{1e3 * seconds:.0f} ms")
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

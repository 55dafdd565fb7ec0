"""Writes a peer's cutouts, and prints the seconds for each image. It runs in rembg's environment.

    python peer_cutouts.py INPUT_DIRECTORY OUTPUT_DIRECTORY [ISNET.onnx]

Without the last argument, it uses rembg's u2netp.
"""

import io
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import rembg
from PIL import Image

CutoutFunction = Callable[[bytes], bytes]
"""Converts the content of an image file to the content of its cutout's PNG file."""


def _load_u2netp() -> CutoutFunction:
    session = rembg.new_session("u2netp")
    return lambda content: rembg.remove(content, session=session)


def _load_isnet(path: str) -> CutoutFunction:
    """Loads IS-Net, with the same decoding, resizing and encoding as rembg's."""
    session = onnxruntime.InferenceSession(path)

    def remove_background(content: bytes) -> bytes:
        image = Image.open(io.BytesIO(content)).convert("RGB")
        square = np.asarray(image.resize((1024, 1024), Image.Resampling.BILINEAR), np.float32)
        (outputs,) = session.run(
            [session.get_outputs()[0].name],
            {"input": (square.transpose(2, 0, 1)[None] - 128) / 256},
        )
        alpha = Image.fromarray((255 * outputs[0, 0].clip(0, 1) + 0.5).astype(np.uint8))
        alpha = alpha.resize(image.size, Image.Resampling.BILINEAR)
        cutout = Image.composite(image.convert("RGBA"), Image.new("RGBA", image.size), alpha)
        buffer = io.BytesIO()
        cutout.save(buffer, "PNG")
        return buffer.getvalue()

    return remove_background


def main() -> None:
    """Writes the cutout of each input image, and prints its wall time in seconds."""
    input_directory, output_directory, *isnet_path = sys.argv[1:]
    remove_background = _load_isnet(*isnet_path) if isnet_path else _load_u2netp()
    for path in sorted(Path(input_directory).iterdir()):
        start_time = time.perf_counter()
        cutout = remove_background(path.read_bytes())
        Path(output_directory, f"{path.stem}_cutout.png").write_bytes(cutout)
        print(time.perf_counter() - start_time)


if __name__ == "__main__":
    main()

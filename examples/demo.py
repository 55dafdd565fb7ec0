"""Writes the maps and cutouts of three photos, and an image grid that shows them.

    python examples/demo.py OUTPUT_DIR

The photos are bundled with scikit-image, and are CC0 or in the public domain.
"""

import importlib.resources
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

DETAIL_BOXES = {
    "astronaut.png": (150, 5, 310, 165),
    "camera.png": (235, 270, 435, 470),
    "coffee.png": (340, 40, 520, 160),
}
"""For each image's file name, the region to enlarge: left, top, right, bottom."""
CELL_HEIGHT, CELL_GAP = 260, 6


def composite_on_checkerboard(cutout: Image.Image) -> Image.Image:
    """Returns the RGBA image `cutout` over a checkerboard, which shows its transparency."""
    y, x = np.indices(cutout.size[::-1]) // 10
    checkerboard = Image.fromarray(np.where((y + x) % 2, 205, 245).astype(np.uint8))
    return Image.alpha_composite(checkerboard.convert("RGBA"), cutout)


def main(output_directory: Path) -> None:
    """Runs `saljax predict`, then draws a column for each image: original, cutout and detail.

    Args:
        output_directory: Receives photos/, results/ and sheet.jpg.
    """
    input_directory, result_directory = output_directory / "photos", output_directory / "results"
    input_directory.mkdir(parents=True, exist_ok=True)
    for name in DETAIL_BOXES:
        source = importlib.resources.files("skimage.data") / name
        (input_directory / name).write_bytes(source.read_bytes())
    arguments = [str(input_directory), f"--output_dir={result_directory}", "--output=map,cutout"]
    subprocess.run([sys.executable, "-m", "saljax_launch.predict", *arguments], check=True)

    columns = []
    for name, box in DETAIL_BOXES.items():
        image = Image.open(input_directory / name).convert("RGBA")
        cutout = Image.open(result_directory / name.replace(".", "_cutout."))
        detail = Image.alpha_composite(Image.new("RGBA", image.size, "teal"), cutout).crop(box)
        size = CELL_HEIGHT * image.width // image.height, CELL_HEIGHT
        cells = [cell.resize(size, Image.Resampling.LANCZOS) for cell in (image, cutout, detail)]
        cells = [composite_on_checkerboard(cell) for cell in cells]
        columns.append(np.vstack([ImageOps.expand(cell, CELL_GAP // 2, "white") for cell in cells]))
    grid_path = output_directory / "sheet.jpg"
    Image.fromarray(np.hstack(columns)).convert("RGB").save(grid_path, quality=88)
    print(f"Open {grid_path}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "demo"))

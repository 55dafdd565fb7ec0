"""Compares the optional metrics with their references, on PiCANet's decoded maps of SOD.

Both sides start from 8-bit arrays and use one thread, so the ratio holds for any number of cores.
"""

import functools
import json
import tempfile
from pathlib import Path

import numpy as np

import saljax
from benchmarks import inputs
from benchmarks.cpu_timing import measure_each_call
from benchmarks.timing import run_process
from saljax_common.datasets import mask_files
from saljax_common.metrics.optional import OPTIONAL_METRICS
from saljax_common.metrics.pairs import MapPair

_PEER_SCRIPT = Path(__file__).with_name("peer_optional_metrics.py")


def main() -> None:
    """Runs the benchmark, and prints a Markdown table."""
    parser = inputs.make_parser(__doc__)
    parser.add_argument("--images", type=int, default=50, help="the number of images")
    args = parser.parse_args()
    dataset, maps_directory = saljax.open_dataset(args.data / "SOD"), args.data / "maps/PiCANet/SOD"
    pairs = [
        (
            mask_files.read_map(f"{maps_directory}/{image_id}.png"),
            dataset.mask(index) * np.uint8(255),
        )
        for index, image_id in enumerate(dataset.ids[: args.images])
    ]
    with tempfile.TemporaryDirectory() as directory:
        paths = Path(directory, "pairs.npz"), Path(directory, "result.json")
        np.savez(paths[0], *pairs)
        run_process([args.peers / "pysodmetrics/bin/python", _PEER_SCRIPT, *paths])
        peer_results = json.loads(paths[1].read_text())
    print("| Metric | saljax | Reference | Ratio | Largest difference |\n|---|--:|--:|--:|--:|")
    for name, (peer_seconds, peer_values) in peer_results.items():
        seconds, values = measure_each_call(functools.partial(_compute_metric, name), pairs)
        times = (f"{1e3 * total / len(pairs):.2f} ms" for total in (seconds, peer_seconds))
        difference = np.nanmax(np.abs(np.subtract(values, peer_values)))
        print(
            f"| {name} | {' | '.join(times)} | {peer_seconds / seconds:.1f}× | {difference:.0e} |"
        )


def _compute_metric(name: str, saliency: np.ndarray, mask: np.ndarray) -> float:
    pair = MapPair(saliency, mask > 128, int(saliency.min()), int(saliency.max()))
    return OPTIONAL_METRICS[name](pair)


if __name__ == "__main__":
    main()

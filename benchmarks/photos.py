"""Compares `saljax predict` with rembg's u2netp on ECSSD's images, timing whole processes."""

import statistics
import sys
import tempfile
from pathlib import Path

import saljax
from benchmarks.inputs import (
    SALJAX_EXECUTABLE,
    make_parser,
    make_symlink_directory,
    write_upscaled_images,
)
from benchmarks.timing import ResourceUsage, run_process

_PEER_NAME = "rembg u2netp"


def main() -> None:
    """Runs the benchmark, and prints Markdown tables."""
    parser = make_parser(__doc__)
    parser.add_argument("--photos", type=int, default=300, help="the number of images")
    parser.add_argument("--models", default="deepshallow-vit,deepshallow-resnet18,bsfe,rbd")
    parser.add_argument("--tenfold", action="store_true", help="also run ten times as many images")
    parser.add_argument("--plot", type=Path, help="the file for a plot of MAE against speed")
    help_text = "skip empty caches, --help and --size=364; rembg then uses its default cache"
    parser.add_argument("--quick", action="store_true", help=help_text)
    args = parser.parse_args()
    sources = sorted((args.data / "ECSSD/images").glob("*.jpg"))
    rembg, models, image_count = args.peers / "rembg/bin/rembg", args.models.split(","), args.photos

    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        maps_directory = work_directory / "maps"
        saljax_env = {"SALJAX_CACHE_DIR": str(work_directory / "saljax_cache")}
        rembg_env = {} if args.quick else {"NUMBA_CACHE_DIR": str(work_directory / "rembg_cache")}

        def run_saljax(path: Path, model: str = models[0], *flags: str) -> ResourceUsage:
            output_directory = maps_directory / path.name / "".join([model, *flags])
            flags = (f"--output_dir={output_directory}", f"--model={model}", *flags)
            return run_process([SALJAX_EXECUTABLE, "predict", path, *flags], saljax_env)

        def run_rembg(path: Path) -> ResourceUsage:
            if path.is_dir():
                subcommand, output_path = "p", maps_directory / path.name / _PEER_NAME
            else:
                subcommand, output_path = "i", work_directory / "map.png"
            command = [rembg, subcommand, "-m", "u2netp", "-om", path, output_path]
            return run_process(command, rembg_env)

        print(f"| Whole process | saljax | {_PEER_NAME} | Ratio |\n|---|--:|--:|--:|")
        seconds, peer_seconds = run_saljax(sources[0]).seconds, run_rembg(sources[0]).seconds
        if not args.quick:
            _print_row("one image, empty caches", seconds, peer_seconds)
            peer_seconds = run_process([rembg, "--help"], rembg_env).seconds
            seconds = run_process([SALJAX_EXECUTABLE, "--help"]).seconds
            _print_row("`saljax --help`", seconds, peer_seconds)
            seconds = run_process([sys.executable, "-c", "import saljax"]).seconds
            _print_row("`import saljax`", seconds, peer_seconds)
        pairs = [(run_saljax(path).seconds, run_rembg(path).seconds) for path in sources[1:6]]
        _print_row("one image, warm caches", *map(statistics.median, zip(*pairs, strict=True)))

        write_upscaled_images(sources[:1], (3000, 4000), work_directory / "large")
        large_path = work_directory / "large/0.jpg"
        cutout_flags = "--output=cutout", "--overwrite"
        # The first run fills the caches.
        seconds = min(run_saljax(large_path, models[0], *cutout_flags).seconds for _ in range(3))
        command = [rembg, "i", "-m", "u2netp", large_path, work_directory / "cutout.png"]
        peer_seconds = min(run_process(command, rembg_env).seconds for _ in range(2))
        _print_row("one 12-megapixel cutout", seconds, peer_seconds)

        warmup_directory = make_symlink_directory(sources[::-1], 48, work_directory / "warmup")
        input_directory = make_symlink_directory(sources, image_count, work_directory / "images")
        peer_usage = run_rembg(input_directory)
        usages = {}
        for model in models:
            run_saljax(warmup_directory, model)  # Fills the caches, using different images.
            usage = usages[model] = run_saljax(input_directory, model)
            _print_row(f"{image_count} images, `{model}`", usage.seconds, peer_usage.seconds)
        for flag in ["--precision=float32"] + ([] if args.quick else ["--size=364"]):
            run_saljax(warmup_directory, models[0], flag)
            seconds = run_saljax(input_directory, models[0], flag).seconds
            _print_row(f"{image_count} images, `{flag}`", seconds, peer_usage.seconds)

        memory_rows = {f"`{models[0]}`, {image_count} images": usages[models[0]]}
        if args.tenfold:
            directory = make_symlink_directory(
                sources, 10 * image_count, work_directory / "tenfold"
            )
            memory_rows[f"`{models[0]}`, {10 * image_count} images"] = run_saljax(directory)
        memory_rows[f"{_PEER_NAME}, {image_count} images"] = peer_usage
        print("\n| Run | Time | Peak memory |\n|---|--:|--:|")
        for label, usage in memory_rows.items():
            print(f"| {label} | {usage.seconds:.1f} s | {usage.peak_mb:.0f} MB |")
        if args.plot:
            masks = sorted((args.data / "ECSSD/masks").glob("*.png"))
            dataset = make_symlink_directory(masks, image_count, work_directory / "dataset/masks")
            usages[_PEER_NAME] = peer_usage
            _plot_mae_against_speed(usages, maps_directory / "images", dataset, args.plot)


def _plot_mae_against_speed(
    usages: dict[str, ResourceUsage], maps_directory: Path, dataset: Path, output_path: Path
) -> None:
    # This is imported late, because a child's peak memory starts at its parent's.
    from matplotlib.figure import Figure

    figure = Figure((6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, usage in usages.items():
        result = saljax.evaluate(maps_directory / name, dataset)
        point = result.images / usage.seconds, result["mae"]
        color, y_offset = ("gray", -14) if name == _PEER_NAME else ("C0", 7)
        axes.plot(*point, "o", color=color)
        axes.annotate(name, point, (0, y_offset), textcoords="offset points", ha="center")
    axes.set(
        xscale="log", xlabel="images per second, whole process", ylabel="MAE (lower is better)"
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xticks([3, 5, 10, 20, 50, 100], minor=False)
    axes.minorticks_off()
    axes.margins(0.15)
    figure.savefig(output_path, dpi=110)


def _print_row(label: str, seconds: float, peer_seconds: float) -> None:
    ratio = peer_seconds / seconds
    print(f"| {label} | {seconds:.2f} s | {peer_seconds:.1f} s | {ratio:.1f}× |", flush=True)


if __name__ == "__main__":
    main()

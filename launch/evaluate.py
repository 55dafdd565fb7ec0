"""Evaluate models, or directories of precomputed maps, on datasets.

Usage: saljax evaluate --dataset=DIR,... [--model=[NAME=]MODEL,...] [--maps=[NAME=]DIR,...]
                       --output_dir=DIR

Prints a table, and writes results.json, per-image metrics, tables, plots, a figure of examples and
report.html. A repeated NAME is one row, with the mean and SD of its runs. Rerunning the command
resumes the evaluation.

Example: saljax evaluate --dataset=data/ECSSD,data/SOD --model=rbd,Ours=run --output_dir=scores
"""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

from saljax.registry import DEFAULT_MODEL
from saljax_common.errors import UsageError
from saljax_common.runtime import files, hosts

from . import dataset_flags
from .arguments import parse_list_flag
from .command import Command, main
from .model_flags import define_model_flags, get_shard, load_model

if TYPE_CHECKING:
    from saljax.scoring.map_sources import Method
    from saljax_common.datasets import Dataset

_logger = logging.getLogger("saljax")


def _define_flags(values: flags.FlagValues) -> None:
    list_flags = {
        "dataset": "Directories of images and masks in any common layout, or tfds:NAME",
        "model": "Bundled models, model directories, workdirs or WORKDIR@STEP. Without --maps: the "
        "default model",
        "maps": "Directories of maps, optionally with one subdirectory per dataset",
        "scores": "The tables' metrics, such as mae,max_f,s_measure. These are computed only if "
        "named: iou,dice,boundary_iou,mba,hce,si_mae,sad,mse,grad,conn and registered metrics",
        "examples": "Images for examples.png, as ID or DATASET/ID. Default: from easy to hard",
    }
    for name, help_text in list_flags.items():
        flags.DEFINE_multi_string(name, None, help_text, values)
    dataset_flags.define_dataset_flags(values)
    flags.DEFINE_string("output_dir", None, "The directory to write the results to.", values)
    help_text = "standard applies min-max normalization to each map; raw does not."
    flags.DEFINE_enum("protocol", "standard", ["standard", "raw"], help_text, values)
    help_text = "If a directory lacks some maps of a dataset: skip scores the others."
    flags.DEFINE_enum("missing", "error", ["error", "skip"], help_text, values)
    help_text = "Test-time augmentation: flip averages a model's map with its mirror image's."
    flags.DEFINE_enum("tta", "none", ["none", "flip"], help_text, values)
    define_model_flags(values)


def _run_command(values: flags.FlagValues, arguments: list[str]) -> int:
    if arguments:
        raise UsageError(f"unexpected argument {arguments[0]!r}: separate values with commas.")
    models, maps = parse_list_flag(values, "model"), parse_list_flag(values, "maps")
    if not dataset_flags.has_dataset(values) or not values.output_dir:
        raise UsageError("--dataset=DIR (or --mask_dir=DIR) and --output_dir=DIR are required.")
    metric_names = parse_list_flag(values, "scores")
    example_ids = parse_list_flag(values, "examples")
    hosts.join_job()
    shard_index, shard_count = get_shard(values)

    from concurrent.futures import ThreadPoolExecutor

    if not models and not maps:
        models = [DEFAULT_MODEL]
    datasets = dataset_flags.open_datasets(values, need_pictures=bool(models))
    with ThreadPoolExecutor(1) as executor:  # Hashes the files while libraries and models load.
        executor.submit(lambda: [dataset.fingerprint for dataset in datasets])
        from saljax.evaluation.api import compare

        methods = _load_methods(models, maps, datasets, values)
    results = compare(
        methods,
        datasets,
        values.protocol,
        output_dir=values.output_dir,
        scores=metric_names,
        examples=example_ids,
        missing=values.missing,
        tta=values.tta,
        batch_size=values.batch_size,
        workers=values.workers,
        overwrite=values.overwrite,
        shard=(shard_index, shard_count) if shard_count > 1 else None,
        across_hosts=values.shard is None,
    )
    if results:
        print(results)
        _logger.info("Report: %s", Path(values.output_dir, "report.html"))
    if failure_count := sum(len(result.failures) for result in results):
        _logger.error("The metrics are incomplete: %d failed, as listed above.", failure_count)
    return 1 if failure_count else 0


def _load_methods(
    models: list[str], maps: list[str], datasets: list["Dataset"], values: flags.FlagValues
) -> dict[str, list["Method"]]:
    """Returns the runs of each method by its name: loaded `models`, then `maps` directories."""
    from saljax.evaluation import naming, planning

    methods: dict[str, list[Method]] = {}
    for index, (name, source) in enumerate(naming.name_sources(models, maps, datasets)):
        run = load_model(source, values) if index < len(models) else files.to_local_path(source)
        if planning.is_model_source(run):
            raise UsageError(f"{source} is a model, not a directory of maps: use --model.")
        methods.setdefault(name, []).append(run)
    return methods


COMMAND = Command("evaluate", __doc__, _define_flags, _run_command)

if __name__ == "__main__":
    main(COMMAND)

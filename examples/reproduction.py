"""The flags, training, evaluation and reporting that both reproduction scripts use."""

import argparse
import dataclasses
import functools
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from reproduction_data import (
    find_maps,
    normalize_name,
    open_datasets,
    open_training_dataset,
    prepare_data_directory,
)
from reproduction_page import Page, Table

import saljax
from saljax.evaluation import sample_by_difficulty
from saljax.markup import escape_markdown


@dataclasses.dataclass(frozen=True)
class Paper:
    """The settings that are specific to one paper's script.

    Attributes:
        name: The method's name in the report.
        dataset_names: The test datasets.
        presets: The configs that `--config` can select.
        bundled_model: The model to use if none is trained or passed.
        ablation_name: The row name of the ablation model, which is trained separately.
        ablation_overrides: The config fields in which the ablation model differs.
        tiny_overrides: The config fields that `--tiny` sets.
        flag_names: This script's aliases of `--model` and `--twin`.
        inference_fields: The config fields that `--set` can change without training.
    """

    name: str
    dataset_names: Sequence[str]
    presets: Mapping[str, Any]
    bundled_model: str
    ablation_name: str
    ablation_overrides: Mapping[str, Any]
    tiny_overrides: Mapping[str, Any]
    flag_names: tuple[str, str]
    inference_fields: Collection[str] = ()


def parse_flags(
    paper: Paper, description: str | None, arguments: Sequence[str] | None
) -> argparse.Namespace:
    """Parses a script's command line.

    Args:
        paper: The script's settings.
        description: The introduction of `--help`.
        arguments: The command-line arguments, or None for `sys.argv`.

    Returns:
        The flags. `set` is a dict, and `train` is true if any flag implies training.

    Raises:
        SystemExit: If a flag is invalid.
    """
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_flag = parser.add_argument
    add_repeatable_flag = functools.partial(parser.add_argument, action="append", default=[])
    model_alias, ablation_alias = paper.flag_names
    add_flag("--data", type=Path, help="a directory with a subdirectory for each dataset")
    add_flag("--output_dir", type=Path, default=f"reproduced_{normalize_name(paper.name)}")
    add_flag("--train", action="store_true", help="train the paper's recipe and its ablation model")
    add_flag("--config", choices=paper.presets, help="train this preset instead")
    add_flag("--steps", help="train for this number of steps instead")
    add_repeatable_flag("--set", metavar="FIELD=VALUE", help="set a config field; repeatable")
    add_flag("--model", model_alias, metavar="MODEL", help="a trained model")
    ablation_help = f"a trained model for the row {paper.ablation_name!r}, or none"
    add_flag("--twin", ablation_alias, metavar="MODEL", help=ablation_help)
    maps_help = "a baseline's maps, in a subdirectory for each dataset; repeatable"
    add_repeatable_flag("--maps", metavar="NAME=DIR", help=maps_help)
    add_flag("--examples", metavar="ID,DATASET/ID", help="the images of the qualitative figure")
    tiny_help = "train a tiny network; without --data, on synthetic images"
    add_flag("--tiny", action="store_true", help=tiny_help)
    add_flag(
        "--overwrite", action="store_true", help="replace other files and runs in --output_dir"
    )
    flags = parser.parse_args(arguments)
    for assignment in flags.set:
        if "=" not in assignment:
            parser.error(f"--set must be FIELD=VALUE, got {assignment!r}")
    flags.train = bool(flags.train or flags.config or flags.steps or flags.tiny)
    flags.set = dict(assignment.split("=", 1) for assignment in flags.set)
    will_train = flags.train and not (flags.model and flags.twin)
    if not will_train and (fields := sorted(flags.set.keys() - {*paper.inference_fields})):
        parser.error(f"--set={fields[0]} applies only to training: add --train")
    return flags


class Reproduction:
    """One run of a reproduction script.

    Attributes:
        paper: The script's settings.
        flags: The result of `parse_flags`.
        data_directory: The directory that contains the datasets.
        datasets: The test datasets that are present, by name.
        page: The report, which `write_report` writes.
    """

    def __init__(self, paper: Paper, flags: argparse.Namespace) -> None:
        """Opens the datasets of `paper` and locates the baselines' maps, as `flags` specifies.

        Raises:
            SystemExit: If there is no test dataset, a directory is invalid, or the report would
                replace a file that this script did not write.
        """
        self.paper, self.flags = paper, flags
        self.data_directory = prepare_data_directory(flags)
        self.datasets = open_datasets(self.data_directory, paper.dataset_names)
        if not self.datasets:
            names = ", ".join(paper.dataset_names)
            raise SystemExit(f"{self.data_directory} contains none of the datasets {names}.")
        image_counts = {name: len(self.datasets.get(name, ())) for name in paper.dataset_names}
        self.page = Page(paper.name, image_counts, flags.output_dir, flags.overwrite)
        # Datasets with the same baselines form a group, and are evaluated in one call.
        self._dataset_groups: dict[tuple[tuple[str, Path], ...], list[str]] = {}
        baselines = [find_maps(value, paper.dataset_names) for value in flags.maps]
        for name in self.datasets:
            key = tuple((method, paths[name]) for method, paths in baselines if name in paths)
            self._dataset_groups.setdefault(key, []).append(name)
        self._baseline_names = [method for method, _ in baselines]
        if not flags.data:
            self.page.notes.append("The images are synthetic, so these metrics are meaningless.")

    def resolve_models(self) -> tuple[str | Path, str | Path | None]:
        """Selects or trains the models, and notes their origin in the report.

        Returns:
            The name or directory of the model, and of the ablation model if there is one.

        Raises:
            SystemExit: If a model must be trained and there is no training dataset.
            UsageError: If a model cannot be loaded, or a config field is invalid.
        """
        flags, paper = self.flags, self.paper
        config = paper.presets[flags.config or "paper"]
        if flags.model and not flags.config:  # The ablation model must otherwise have its config.
            config = saljax.load_weights(flags.model)[0]
        workdir_name, ablation_workdir_name = (name.lstrip("-") for name in paper.flag_names)
        model, ablation_model = flags.model, flags.twin
        for row_name, source in ((paper.name, model), (paper.ablation_name, ablation_model)):
            if source and source != "none":
                saljax.load_weights(source)  # Raises for a wrong name before hours of training.
                model_name = escape_markdown(Path(source).name)
                self.page.notes.append(f"{row_name} is the previously trained model {model_name}.")
        if not model and flags.train:
            model = self._train_model(paper.name, workdir_name, config, {})
        elif not model:
            model = paper.bundled_model
            self.page.notes.append(
                f"{paper.name} is the bundled `{model}`, which is smaller than the paper's network "
                "and has a different recipe. `--train` trains the published one."
            )
        if not ablation_model and flags.train:
            ablation_model = self._train_model(
                paper.ablation_name, ablation_workdir_name, config, paper.ablation_overrides
            )
        elif ablation_model in (None, "none"):
            ablation_model = None
            self.page.notes.append(
                f'Omitted: "{paper.ablation_name}", which needs `--train` or `--twin`.'
            )
        return model, ablation_model

    def evaluate_models(self, models: Mapping[str, saljax.Model]) -> list[saljax.Result]:
        """Evaluates the models and the baselines, and writes the evaluation's files and figures.

        Args:
            models: The models, by row name.

        Returns:
            One result for each method and each dataset that it was evaluated on.

        Raises:
            SystemExit: If two methods have the same name, or a file cannot be read.
        """
        names = [*models, *self._baseline_names]
        if duplicates := [name for name in names if names.count(name) > 1]:
            raise SystemExit(f"Two rows are named {duplicates[0]}: pass --maps=NAME=DIR.")
        results: list[saljax.Result] = []
        for baselines, group in self._dataset_groups.items():
            results += saljax.compare(
                {**dict(baselines), **models},
                [self.datasets[name] for name in group],
                output_dir=self.flags.output_dir / self._get_group_directory(group),
                examples=self._select_examples(group),
                overwrite=self.flags.overwrite,
            )
        if not all(result.complete for result in results):
            raise SystemExit("Some files could not be read, so paper.md was not written.")
        return results

    def add_metric(self, results: Sequence[saljax.Result], metric: str, published: Table) -> None:
        """Adds a metric's table to the report. The ablation model has a row even if it is omitted.

        Args:
            results: The results of `evaluate_models`.
            metric: "mae" or "max_f".
            published: The paper's values, by method and dataset.
        """
        table: dict[str, dict[str, float]] = {name: {} for name in self._baseline_names}
        for result in results:
            table.setdefault(result.method, {})[result.dataset] = result[metric]
        table.setdefault(self.paper.ablation_name, {})
        self.page.add_metric(metric, table, published)

    def write_report(self, results: Sequence[saljax.Result], model: str | Path) -> None:
        """Draws a model's stages on an easy image, links all figures, and writes the report.

        Args:
            results: The results of `evaluate_models`.
            model: The name or directory of the model whose stages are drawn.
        """
        dataset_name, stages_path = results[0].dataset, Path("stages.png")
        dataset_results = [result for result in results if result.dataset == dataset_name]
        image = self.datasets[dataset_name].image(sample_by_difficulty(dataset_results, 3)[0])
        output_path = self.flags.output_dir / stages_path
        saljax.explain(image, output_path, model, overwrite=self.flags.overwrite)
        for group in self._dataset_groups.values():
            directory = self._get_group_directory(group)
            paths = [directory / "precision_recall.png", directory / "examples.png"]
            self.page.add_figures(f"Curves and examples: {', '.join(group)}", paths)
        self.page.add_figures("The stages on one image", [stages_path])
        self.page.write()

    def _get_group_directory(self, group: Sequence[str]) -> Path:
        """Returns the directory of a dataset group's files, relative to `--output_dir`."""
        return Path("+".join(group) if len(self._dataset_groups) > 1 else "")

    def _train_model(
        self, row_name: str, workdir_name: str, config: Any, model_overrides: Mapping[str, Any]
    ) -> Path:
        """Trains or resumes a model, notes its recipe in the report, and returns its workdir."""
        flags, workdir = self.flags, self.flags.output_dir / workdir_name
        tiny_overrides = self.paper.tiny_overrides if flags.tiny else {}
        overrides = {**tiny_overrides, **flags.set, **model_overrides}
        overrides |= {"steps": flags.steps} if flags.steps else {}
        dataset = open_training_dataset(self.data_directory)
        saljax.train(config, dataset, workdir, overwrite=flags.overwrite, **overrides)
        is_preset = flags.config or not flags.model
        recipe = f"the preset `{flags.config or 'paper'}`" if is_preset else "the model's recipe"
        if overrides:
            assignments = ", ".join(f"{field}={value}" for field, value in overrides.items())
            recipe += f" and {escape_markdown(assignments)}"
        self.page.notes.append(
            f"{row_name} was trained with {recipe}, on {dataset.name} ({len(dataset):,} images). "
            "The paper used MSRA10K."
        )
        return workdir

    def _select_examples(self, group: Sequence[str]) -> list[str]:
        """Returns the ids in `--examples`, except those that only other dataset groups contain."""

        def collect_ids(dataset_names: Collection[str]) -> set[str]:
            return {
                prefix + image_id
                for name in dataset_names
                for image_id in self.datasets[name].ids
                for prefix in ("", f"{name}/")
            }

        other_ids = collect_ids(self.datasets) - collect_ids(group)
        requested_ids = (self.flags.examples or "").split(",")
        return [image_id for image_id in requested_ids if image_id and image_id not in other_ids]


def run_script(main: Callable[[], None]) -> None:
    """Calls `main` with saljax's logging enabled; a `SaljaxError` exits without a traceback."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("saljax").setLevel(logging.INFO)
    try:
        main()
    except saljax.SaljaxError as error:
        raise SystemExit(str(error)) from None

"""The metrics of one method on one dataset, aggregated from the result cache and over runs."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np
from jaxtyping import Float

from saljax.scoring import result_cache
from saljax_common.datasets import Dataset
from saljax_common.metrics.accumulator import MetricAccumulator
from saljax_common.metrics.histograms import compute_curves
from saljax_common.metrics.names import CURVE_NAMES, METRIC_NAMES


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Result(Mapping[str, float]):
    """Holds one method's metrics on one dataset, and maps their names to values: `result["mae"]`.

    If the method has several runs, such as training seeds, every value is their mean.

    Attributes:
        dataset: The dataset's name.
        method: The method's name.
        protocol: `standard` or `raw`.
        scores: The value of each of `metric_names`, and of `max_f_matlab`; NaN without images.
        curves: The mean `precision`, `recall`, `f` and `e`: float64 [256], for thresholds 0 to 255.
        ids: The ids of the dataset's images.
        rows: Each image's metrics: float64 [len(ids), len(metric_names)]. The row of an image that
            was not scored is NaN.
        contributions: Like `rows`, but with max F and max E at the dataset's best thresholds, so
            that the mean of each column is the dataset's metric.
        failures: The error message for each id that could not be scored.
        unmasked: The number of images that were skipped because they have no mask.
        metric_names: The nine `METRIC_NAMES`, and then the additional metrics in `scores=`.
        missing: The ids of the images that were skipped because the method has no map of them.
        mask_encoding: How the dataset's masks were read.
        tta: The test-time augmentation with which the maps were predicted: `none` or `flip`.
        runs: The result of each run, named after its source, or none if there is only one.
    """

    dataset: str
    method: str
    protocol: str
    scores: dict[str, float]
    curves: dict[str, Float[np.ndarray, " 256"]]
    ids: Sequence[str]
    rows: Float[np.ndarray, "images metrics"]
    contributions: Float[np.ndarray, "images metrics"]
    failures: dict[str, str]
    unmasked: int
    metric_names: Sequence[str] = METRIC_NAMES
    missing: Sequence[str] = ()
    mask_encoding: str = "binary"
    tta: str = "none"
    runs: Sequence["Result"] = ()

    @property
    def images(self) -> int:
        """The number of images that were scored, by every run."""
        return len(self.ids) - len(self.failures) - len(self.missing)

    @property
    def complete(self) -> bool:
        """Whether every image with a mask was scored."""
        return not (self.failures or self.missing)

    @property
    def is_absent(self) -> bool:
        """Whether the method has no maps of this dataset, for which tables show a dash."""
        return len(self.missing) == len(self.ids) and not self.runs

    @property
    def is_partial(self) -> bool:
        """Whether the method has maps of this dataset, but some images were not scored."""
        return not (self.complete or self.is_absent)

    @property
    def first_run(self) -> "Result":
        """The first of `runs`, whose maps the figures show, or this result if it has only one."""
        return self.runs[0] if self.runs else self

    @property
    def sd(self) -> dict[str, float]:
        """The sample standard deviation of each metric over `runs`. Empty for a single run."""
        names = self.scores if self.runs else ()
        return {name: float(np.std([run[name] for run in self.runs], ddof=1)) for name in names}

    @property
    def curve_sd(self) -> dict[str, Float[np.ndarray, " 256"]]:
        """The sample standard deviation of each curve over `runs`. Empty for a single run."""
        names = self.curves if self.runs else ()
        return {name: np.std([run.curves[name] for run in self.runs], 0, ddof=1) for name in names}

    def __getitem__(self, name: str) -> float:
        return self.scores[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.scores)

    def __len__(self) -> int:
        return len(self.scores)

    def __repr__(self) -> str:
        count = self.images if self.complete else f"INCOMPLETE: {self.images} of {len(self.ids)}"
        deviations = {name: f" ± {sd:.4f}" for name, sd in self.sd.items()}
        metrics = ", ".join(f"{name} {self[name]:.4f}{deviations.get(name, '')}" for name in self)
        return f"{self.method} on {self.dataset} ({count} images, {self.protocol}): {metrics}"


def aggregate_records(
    cache: result_cache.ResultCache,
    dataset: Dataset,
    dataset_name: str,
    method_name: str,
    protocol: str,
    failures: Mapping[int, str],
    missing_indices: Collection[int],
) -> Result:
    """Aggregates the per-image records of a result cache.

    Args:
        cache: The result cache of one method on `dataset`.
        dataset: The dataset.
        dataset_name: The dataset's name in the result.
        method_name: The method's name in the result.
        protocol: The protocol with which the records were computed.
        failures: The error message for each image index that could not be scored.
        missing_indices: The indices of the images that the method has no map of.

    Returns:
        The result. Every other image that lacks a record is listed in its `failures`.
    """
    is_scored = result_cache.find_complete_images(cache)
    metric_names = (*METRIC_NAMES, *cache.metric_directories)

    def read_scored_records() -> Iterator[np.ndarray]:
        chunks = result_cache.read_records(cache)
        return (records[is_scored[records["index"]]] for records in chunks)

    accumulator = MetricAccumulator()
    rows = np.full((len(dataset), len(metric_names)), np.nan)
    for records in read_scored_records():
        rows[records["index"], : len(METRIC_NAMES)] = records["scores"]
        accumulator.add_images(records["scores"], np.array(records["bins"]))
    mean_metrics = accumulator.compute_mean_metrics()
    for name in cache.metric_directories:
        values = result_cache.read_metric(cache, name)[is_scored]
        rows[is_scored, metric_names.index(name)] = values
        mean_metrics[name] = float(values.mean()) if len(values) else np.nan
    mean_curves, contributions = accumulator.compute_mean_curves(), rows.copy()
    for records in read_scored_records():
        image_curves = compute_curves(np.array(records["bins"]))
        for curve_name in ("f", "e"):
            best_threshold = mean_curves[curve_name].argmax()
            values = image_curves[:, CURVE_NAMES.index(curve_name), best_threshold]
            contributions[records["index"], METRIC_NAMES.index(f"max_{curve_name}")] = values
    failures_by_id = {
        dataset.ids[index]: failures.get(index, f"its record is missing from {cache.directory}.")
        for index in np.flatnonzero(~is_scored).tolist()
        if index not in missing_indices
    }
    return Result(
        dataset=dataset_name,
        method=method_name,
        protocol=protocol,
        scores=mean_metrics,
        curves=mean_curves,
        ids=dataset.ids,
        rows=rows,
        contributions=contributions,
        failures=failures_by_id,
        unmasked=len(dataset.unmasked),
        metric_names=metric_names,
        missing=[dataset.ids[index] for index in sorted(missing_indices)],
        mask_encoding=dataset.mask_encoding,
    )


def average_runs(method_name: str, runs: Sequence[Result]) -> Result:
    """Combines the runs of one method on one dataset.

    Args:
        method_name: The method's name in the result.
        runs: At least one result, all with the same metrics. Absent ones are ignored.

    Returns:
        Their mean. An image that any run did not score counts as not scored.
    """
    runs = [run for run in runs if not run.is_absent] or runs[:1]
    first = dataclasses.replace(runs[0], method=method_name)
    if len(runs) == 1:
        return first
    failures = {image_id: error for run in runs for image_id, error in run.failures.items()}
    missing_ids = {image_id for run in runs for image_id in run.missing} - failures.keys()
    return dataclasses.replace(
        first,
        scores={name: float(np.mean([run[name] for run in runs])) for name in first},
        curves={name: np.mean([run.curves[name] for run in runs], 0) for name in first.curves},
        rows=np.mean([run.rows for run in runs], 0),
        contributions=np.mean([run.contributions for run in runs], 0),
        failures=failures,
        missing=sorted(missing_ids),
        runs=runs,
    )

"""Reproduces figures 1, 3, 4 and 5 of BSFE (Yan et al., 2016), with an ablation of each component.

    python examples/reproduce_bsfe.py --data=DIR            # the bundled model
    python examples/reproduce_bsfe.py --data=DIR --train    # the paper's recipe
    python examples/reproduce_bsfe.py --tiny                # a smoke test

It evaluates each variant on SOD and the paper's four test datasets, if DIR contains them. The
ablation model (--twin) has no pretraining. It also reports MAE separately for the images whose
object touches the border. Running it again resumes.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import reproduction
from reproduction_page import format_markdown_table

import bsfe_jax
import saljax

FOREGROUND_PRESETS = {name: vars(preset.foreground) for name, preset in bsfe_jax.PRESETS.items()}
TINY_OVERRIDES = {
    "side": 15,
    "patch": 5,
    "stride": 3,
    "hidden": (16,),
    "patches": 64,
    "context": False,
    "steps": 120,
    "batch_size": 4,
    "optimizer": "adamw",
    "pretrain_rate": 1e-2,
    "pretrain_epochs": 1,
    "fine_tune_epochs": (4,),
    "fine_tune_rates": (0.1,),
    "superpixels": 40,
    "fe_fine_tune_epochs": 10,
}
PAPER = reproduction.Paper(
    name="BSFE",
    dataset_names=("ECSSD", "PASCAL-S", "SED1", "SED2", "SOD"),
    presets=bsfe_jax.PRESETS,
    bundled_model="bsfe",
    ablation_name="Without pretraining",
    ablation_overrides={"pretrain_epochs": 0},
    tiny_overrides=TINY_OVERRIDES,
    flag_names=("--pretrained", "--unpretrained"),
    inference_fields=FOREGROUND_PRESETS["paper"],
)
BORDER_FRACTION = 0.01
"""An object touches the border if it is within this fraction of max(height, width) of an edge."""

MapFunction = Callable[[np.ndarray], np.ndarray]
"""Maps a uint8 RGB image [h, w, 3] to a float map or background mask in [0, 1]."""


def make_cached_background_search(model: saljax.Model) -> MapFunction:
    """Returns the background search of `model`, memoized by image so that the variants share it."""
    search_model = dataclasses.replace(model, stages=model.stages[:2])
    masks: dict[object, np.ndarray] = {}

    def search_background(rgb: np.ndarray) -> np.ndarray:
        key = rgb.shape, hashlib.sha256(rgb.tobytes()).digest()
        if key not in masks:
            masks[key] = search_model.compute_state(rgb)["mask"]
        return masks[key]

    return search_background


def build_variants(
    source: str | Path, ablation_source: str | Path | None, overrides: Mapping[str, str]
) -> dict[str, saljax.Model]:
    """Builds the models of the ablation study.

    Args:
        source: The name or directory of the BSFE model.
        ablation_source: The name or directory of the model without pretraining, if there is one.
        overrides: New values for fields of the model's `ForegroundConfig`.

    Returns:
        The models, by row name.
    """
    model = saljax.load(source)
    config = saljax.load_weights(source)[0].foreground.override_fields(overrides)
    search_background = make_cached_background_search(model)

    def average_mask_by_superpixel(rgb: np.ndarray) -> np.ndarray:
        segments = bsfe_jax.segment(rgb, config)
        return 1 - bsfe_jax.superpixel_mask(segments, search_background(rgb))[segments.labels]

    def make_estimator(
        compute_mask: MapFunction, hierarchical: bool = True, **fields: object
    ) -> MapFunction:
        variant = config.override_fields(fields)
        return lambda rgb: bsfe_jax.estimate_foreground(
            rgb, compute_mask(rgb), hierarchical, variant
        )

    functions = {
        "Border seeds": make_estimator(lambda rgb: bsfe_jax.border_mask(rgb, config)),
        "Mask alone": lambda rgb: 1 - search_background(rgb),
        "Mask by superpixel": average_mask_by_superpixel,
        "One FE-SAE": make_estimator(search_background, hierarchical=False),
        "BSFE": make_estimator(search_background),
    }
    for preset, fields in FOREGROUND_PRESETS.items():
        differing_fields = {
            field: value
            for field, value in fields.items()
            if any(value != other[field] for other in FOREGROUND_PRESETS.values())
        }
        if config.override_fields(differing_fields) != config:
            estimator = make_estimator(search_background, **differing_fields)
            functions[f"With {preset}'s algorithm 1"] = estimator
    fingerprints = dict.fromkeys(functions, model.fingerprint)
    if ablation_source:
        ablation_model = saljax.load(ablation_source)
        functions[PAPER.ablation_name] = make_estimator(
            make_cached_background_search(ablation_model)
        )
        fingerprints[PAPER.ablation_name] = ablation_model.fingerprint
    return {"RBD": saljax.load("rbd")} | {
        name: saljax.Model.from_function(function, name, f"{fingerprints[name]} {config}")
        for name, function in functions.items()
    }


def touches_border(mask: np.ndarray) -> bool:
    """Returns whether the ground-truth `mask`, booleans [h, w], has foreground near an edge."""
    margin = max(1, round(BORDER_FRACTION * max(mask.shape)))
    return bool(mask.sum() > mask[margin:-margin, margin:-margin].sum())


def format_border_table(
    results: Sequence[saljax.Result], datasets: Mapping[str, saljax.Dataset]
) -> str:
    """Formats the MAE of the images whose object touches the border, and of the other images.

    Args:
        results: One result for each method and dataset.
        datasets: The evaluated datasets, by name.

    Returns:
        A Markdown table with a row for each method and two columns for each dataset.
    """
    table: dict[str, dict[str, float]] = {result.method: {} for result in results}
    columns = []
    for name, dataset in datasets.items():
        is_touching = np.array([touches_border(dataset.mask(i)) for i in range(len(dataset))])
        for label, is_selected in (("touching", is_touching), ("the rest", ~is_touching)):
            columns.append(f"{name}, {label} ({is_selected.sum()})")
            for result in results:
                if result.dataset == name and is_selected.any():
                    errors = result.rows[is_selected, list(result).index("mae")]
                    table[result.method][columns[-1]] = float(errors.mean())
    return format_markdown_table(table, {column: column for column in columns})


def main(arguments: Sequence[str] | None = None) -> None:
    """Writes `paper.md`, its figures and the evaluation's files, for command-line `arguments`."""
    flags = reproduction.parse_flags(PAPER, __doc__, arguments)
    run = reproduction.Reproduction(PAPER, flags)
    overrides = {
        field: value for field, value in flags.set.items() if field in PAPER.inference_fields
    }
    model, ablation_model = run.resolve_models()
    results = run.evaluate_models(build_variants(model, ablation_model, overrides))
    for field, value in overrides.items():
        run.page.notes.append(f"Foreground estimation uses `{field}={value}`.")
    run.page.notes.append("The paper only plots its metrics, so there are no published rows.")
    for metric in ("mae", "max_f"):
        run.add_metric(results, metric, {})
    border_table = format_border_table(results, run.datasets)
    run.page.sections.append(f"## MAE where the object touches the border\n\n{border_table}")
    run.write_report(results, model)


if __name__ == "__main__":
    reproduction.run_script(main)

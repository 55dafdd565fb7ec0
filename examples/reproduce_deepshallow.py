"""Reproduces table 1 and figures 2 to 6 of Deep-Shallow (Zhang et al., 2017).

    python examples/reproduce_deepshallow.py --data=DIR            # the bundled model
    python examples/reproduce_deepshallow.py --data=DIR --train    # the paper's recipe
    python examples/reproduce_deepshallow.py --tiny                # a smoke test

It evaluates four methods on each of the paper's eight test datasets that DIR contains: RBD, the
deep model alone (the ablation model, --twin), DS, and DSM (DS with superpixel fusion). Running it
again resumes.
"""

from collections.abc import Sequence

import flax.linen as nn
import jax
import reproduction

import deepshallow_jax
import saljax

DATASET_NAMES = ("ECSSD", "DUT-OMRON", "SED1", "SED2", "PASCAL-S", "SOD", "HKU-IS", "THUR")
PUBLISHED_MAE = {  # From table 1. The deep model alone appears only in a bar chart, without values.
    "RBD": (0.1739, 0.1467, 0.1407, 0.1316, 0.1985, 0.2069, 0.1432, 0.1507),
    "DS": (0.0628, 0.0663, 0.0552, 0.0876, 0.0902, 0.1104, 0.0515, 0.0752),
    "DSM": (0.0610, 0.0648, 0.0533, 0.0802, 0.0810, 0.1002, 0.0486, 0.0704),
}
PAPER = reproduction.Paper(
    name="Deep-Shallow",
    dataset_names=DATASET_NAMES,
    presets={
        name: preset for name, preset in deepshallow_jax.PRESETS.items() if preset.prior == "rbd"
    },
    bundled_model="deepshallow-resnet18",
    ablation_name="Deep only",
    ablation_overrides={"shallow": "none", "prior": "none"},
    tiny_overrides={
        "backbone": "toy",
        "pretrained": "",
        "size": 32,
        "steps": 2,
        "batch_size": 2,
        "micro_batches": 1,
    },
    flag_names=("--deep_shallow", "--deep_only"),
)


class TinyBackbone(nn.Module):
    """A backbone of one convolution, so that `--tiny` takes seconds."""

    @nn.compact
    def __call__(self, images: jax.Array, keys: jax.Array | None = None) -> jax.Array:
        """Returns features [batch, h / 8, w / 8, 8] of normalized `images`, ignoring `keys`."""
        return nn.relu(nn.Conv(8, (8, 8), 8)(images))


def main(arguments: Sequence[str] | None = None) -> None:
    """Writes `paper.md`, its figures and the evaluation's files, for command-line `arguments`."""
    deepshallow_jax.register_backbone("toy", lambda config, dtype: TinyBackbone())
    run = reproduction.Reproduction(PAPER, reproduction.parse_flags(PAPER, __doc__, arguments))
    model, ablation_model = run.resolve_models()
    models = {"RBD": saljax.load("rbd")}
    if ablation_model:
        models[PAPER.ablation_name] = saljax.load(ablation_model, mssf=False)
    models |= {"DS": saljax.load(model, mssf=False), "DSM": saljax.load(model, mssf=True)}
    results = run.evaluate_models(models)
    published = {
        name: dict(zip(DATASET_NAMES, row, strict=True)) for name, row in PUBLISHED_MAE.items()
    }
    run.add_metric(results, "mae", published)
    run.write_report(results, model)


if __name__ == "__main__":
    reproduction.run_script(main)

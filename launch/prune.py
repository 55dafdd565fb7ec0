"""Make a ViT model faster by pruning it, without retraining.

Usage: saljax prune MODEL --dataset=DIR --output_dir=DIR [--keep=0.85] [--batches=200]

MODEL is a workdir, a model directory or a bundled model's name.

Example: saljax prune run --dataset=my_masks --output_dir=pruned
"""

from absl import flags

import saljax
from saljax.registry import format_model_argument
from saljax_common.errors import UsageError

from .command import Command, main


def _define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("dataset", None, "The dataset that the model was trained on.", values)
    flags.DEFINE_string("output_dir", None, "The model directory to write.", values)
    help_text = "Fraction of the last six blocks' inference time to keep."
    flags.DEFINE_float("keep", 0.85, help_text, flag_values=values)
    flags.DEFINE_integer("batches", 200, "Batches on which units are ranked.", flag_values=values)


def _run_command(values: flags.FlagValues, arguments: list[str]) -> int:
    if len(arguments) != 1 or not values.dataset or not values.output_dir:
        raise UsageError("Specify one model, --dataset=DIR and --output_dir=DIR.")
    options: dict = {name: values[name].value for name in ("keep", "batches", "overwrite")}
    unit_counts = saljax.prune(arguments[0], values.dataset, values.output_dir, **options)
    for layer, unit_count in unit_counts.items():
        print(f"{layer} keeps {unit_count} units")
    print(f"Pruned. Use it with --model={format_model_argument(values.output_dir)}")
    return 0


COMMAND = Command("prune", __doc__, _define_flags, _run_command)

if __name__ == "__main__":
    main(COMMAND)

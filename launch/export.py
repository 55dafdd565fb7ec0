"""Export a model as a standalone model directory, or as ONNX.

Usage: saljax export MODEL --output_dir=DIR [--int8 | --format=onnx]

MODEL is a workdir, a model directory or a bundled model's name. With --format=onnx, it defaults
to the default model.

Example: saljax export run --output_dir=my_model --int8
"""

from absl import flags

import saljax
from saljax.registry import DEFAULT_MODEL, format_model_argument
from saljax_common.errors import UsageError

from .command import Command, main

_ONNX_FILES = "model.onnx, cutout.onnx and matting.onnx"


def _define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("output_dir", None, "The directory to write to.", values)
    help_text = f"saljax: a model directory. onnx: {_ONNX_FILES}."
    flags.DEFINE_string("format", "saljax", help_text, values)
    flags.DEFINE_bool("int8", False, "Quantize params to int8, for a quarter of the size.", values)


def _run_command(values: flags.FlagValues, arguments: list[str]) -> int:
    if not arguments and values.format == "onnx":
        arguments = [DEFAULT_MODEL]
    if len(arguments) != 1 or not values.output_dir:
        raise UsageError("Specify one model and --output_dir=DIR.")
    options: dict = {name: values[name].value for name in ("format", "int8", "overwrite")}
    saljax.export(arguments[0], values.output_dir, **options)
    if values.format == "onnx":
        print(f"Exported {arguments[0]} to {_ONNX_FILES} in {values.output_dir}")
    else:
        print(f"Exported. Use it with --model={format_model_argument(values.output_dir)}")
    return 0


COMMAND = Command("export", __doc__, _define_flags, _run_command)

if __name__ == "__main__":
    main(COMMAND)

"""Plot the output of each model stage for one image, as STEM_explain.png.

Usage: saljax explain IMAGE --output_dir=DIR [--model=MODEL]

Example: saljax explain cat.jpg --output_dir=out --model=bsfe
"""

from pathlib import Path

from absl import flags

import saljax
from saljax.registry import DEFAULT_MODEL
from saljax_common.errors import UsageError
from saljax_common.runtime import files

from .command import Command, main
from .model_flags import MSSF_HELP, SIZE_HELP


def _define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("output_dir", None, "The directory to write the figure to.", values)
    help_text = "A bundled model's name, a model directory or a workdir."
    flags.DEFINE_string("model", DEFAULT_MODEL, help_text, values)
    flags.DEFINE_integer("size", None, SIZE_HELP, flag_values=values)
    flags.DEFINE_bool("mssf", None, MSSF_HELP, values)


def _run_command(values: flags.FlagValues, arguments: list[str]) -> int:
    if len(arguments) != 1 or not values.output_dir:
        raise UsageError("Specify one image and --output_dir=DIR.")
    image = Path(arguments[0])
    if not image.is_file():
        raise UsageError(f"{image} is not a file: specify one image.")
    path = files.to_local_path(values.output_dir) / f"{image.stem}_explain.png"
    saljax.explain(
        image, path, values.model, size=values.size, mssf=values.mssf, overwrite=values.overwrite
    )
    print(path)
    return 0


COMMAND = Command("explain", __doc__, _define_flags, _run_command)

if __name__ == "__main__":
    main(COMMAND)

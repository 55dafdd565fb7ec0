"""List the bundled models.

Usage: saljax models

Example: saljax models
"""

from absl import flags

from saljax.registry import MODELS, WEIGHTS_DIRECTORY
from saljax_common.errors import UsageError

from .command import Command, main


def _run_command(values: flags.FlagValues, arguments: list[str]) -> int:
    if arguments:
        raise UsageError(f"Unexpected argument {arguments[0]!r}: this command takes no arguments.")
    for name, summary in MODELS.items():
        megabytes = sum(path.stat().st_size for path in (WEIGHTS_DIRECTORY / name).glob("*")) / 1e6
        print(f"{name:<21}{megabytes:5.1f} MB  {summary}")
    return 0


COMMAND = Command("models", __doc__, lambda values: None, _run_command, writes_files=False)

if __name__ == "__main__":
    main(COMMAND)

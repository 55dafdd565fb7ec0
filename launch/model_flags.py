"""The flags shared by the commands that run a model."""

import re
from typing import TYPE_CHECKING

from absl import flags

import saljax
from saljax_common.config import PRECISIONS
from saljax_common.errors import UsageError
from saljax_common.runtime import hosts

if TYPE_CHECKING:
    from saljax_common.inference.model import Model

SIZE_HELP = "The network's square input size, in pixels. Default: the model's setting."
MSSF_HELP = "Apply superpixel fusion as the last stage. Default: the model's setting."


def define_model_flags(values: flags.FlagValues) -> None:
    """Defines --size, --batch_size, --workers, --mssf, --precision and --shard in `values`."""
    integer_flags = {
        "size": SIZE_HELP,
        "batch_size": "Images per batch, over all local devices. Default: chosen for the devices.",
        "workers": "Worker threads, or processes in a long evaluation. Default: the usable cores.",
    }
    for name, help_text in integer_flags.items():
        flags.DEFINE_integer(name, None, help_text, lower_bound=1, flag_values=values)
    flags.DEFINE_bool("mssf", None, MSSF_HELP, values)
    help_text = "The networks' compute dtype; auto uses bfloat16 and int8 where they are faster."
    flags.DEFINE_enum("precision", "auto", PRECISIONS, help_text, values)
    flags.DEFINE_string("shard", None, "I/N: run only shard I of N, with I from 0 to N-1.", values)


def load_model(name: str, values: flags.FlagValues) -> "Model":
    """Loads a model with the options --size, --mssf and --precision.

    Args:
        name: A bundled model's name, a model directory or a workdir.
        values: The parsed flags.

    Returns:
        The loaded model.

    Raises:
        UsageError: If `name` is not a model, or an option does not apply to it.
    """
    return saljax.load(name, size=values.size, mssf=values.mssf, precision=values.precision)


def get_shard(values: flags.FlagValues) -> tuple[int, int]:
    """Determines the shard of the work that this process runs.

    Args:
        values: The parsed flags.

    Returns:
        The shard index and count from --shard or, without that flag, the host index and count.

    Raises:
        UsageError: If --shard is not I/N with I < N.
    """
    if values.shard is None:
        return hosts.join_job()
    match = re.fullmatch(r"(\d+)/(\d+)", values.shard)
    if not match or int(match[1]) >= int(match[2]):
        raise UsageError(
            f"--shard must be I/N with I from 0 to N-1, such as 0/4, got {values.shard!r}."
        )
    return int(match[1]), int(match[2])

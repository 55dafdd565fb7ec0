"""Measure the params, FLOPs, latency, throughput and peak memory of models.

Usage: saljax profile [NAME=]MODEL... [--output_dir=DIR]

Prints a table. With --output_dir, also writes profile.md, profile.csv and profile.tex.

Example: saljax profile deepshallow-vit Ours=runs/mine --output_dir=scores
"""

from absl import flags

from saljax.registry import DEFAULT_MODEL
from saljax_common.errors import UsageError

from .command import Command, main
from .model_flags import define_model_flags, load_model


def _define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("output_dir", None, "A directory to write the three tables to.", values)
    formats = ["markdown", "csv", "latex"]
    flags.DEFINE_enum("format", "markdown", formats, "The format of the printed table.", values)
    help_text = "The approximate duration of each of a model's two timings."
    flags.DEFINE_float("seconds", 2.0, help_text, lower_bound=0, flag_values=values)
    define_model_flags(values)
    delattr(values, "shard")


def _run_command(values: flags.FlagValues, arguments: list[str]) -> int:
    from saljax.evaluation import naming
    from saljax.profiling.api import profile

    named_sources = naming.name_sources(arguments or [DEFAULT_MODEL], [], [])
    sources = dict(named_sources)
    if len(sources) < len(named_sources):
        raise UsageError("two models have the same name: use a unique NAME for each.")
    profiles = profile(
        {name: load_model(source, values) for name, source in sources.items()},
        output_dir=values.output_dir,
        batch_size=values.batch_size,
        workers=values.workers,
        seconds=values.seconds,
        overwrite=values.overwrite,
    )
    texts = {
        "markdown": profiles.format_markdown(),
        "csv": profiles.format_csv(),
        "latex": profiles.format_latex(),
    }
    print(*texts[values.format].splitlines(), sep="\n")
    return 0


COMMAND = Command("profile", __doc__, _define_flags, _run_command)

if __name__ == "__main__":
    main(COMMAND)

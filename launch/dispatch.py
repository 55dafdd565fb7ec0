"""The `saljax` command, which dispatches to the command modules of this package."""

import sys
from collections.abc import Sequence
from typing import NoReturn

from saljax_common.errors import format_suggestion

from . import (
    build_tfds,
    evaluate,
    explain,
    export,
    models,
    predict,
    profile,
    prune,
    serve,
    train_bsfe,
    train_deepshallow,
    train_matting,
)
from .command import execute_command, run_process

_TRAINING_MODULES = (train_deepshallow, train_bsfe, train_matting)
_COMMAND_MODULES = (
    predict,
    serve,
    evaluate,
    profile,
    *_TRAINING_MODULES,
    prune,
    export,
    explain,
    models,
    build_tfds,
)
COMMANDS = {module.COMMAND.name: module.COMMAND for module in _COMMAND_MODULES}


def dispatch_command(arguments: Sequence[str]) -> int:
    """Runs the command that `arguments` starts with, and returns its exit status."""
    arguments = list(arguments)
    if arguments[:1] == ["help"]:
        arguments = [*arguments[1:], "--help"]
    for name, command in COMMANDS.items():
        words = name.split()
        if arguments[: len(words)] == words:
            return execute_command(command, arguments[len(words) :])
    if "--version" in arguments:
        from importlib import metadata

        print("saljax", metadata.version("saljax"))
        return 0
    if arguments[-1:] in (["--help"], ["-h"]) and arguments[:-1] in ([], ["train"]):
        print(_format_overview())
        return 0
    print(_format_usage_error(arguments) if arguments else _format_overview(), file=sys.stderr)
    return 2


def _format_overview() -> str:
    summaries = {name: command.usage.strip().splitlines()[0] for name, command in COMMANDS.items()}
    rows = "\n".join(f"  {name:<19}{summary}" for name, summary in summaries.items())
    return (
        "saljax finds the salient object in an image.\n\n"
        f"Usage: saljax COMMAND [FLAGS]\n\n{rows}\n\n"
        "Example: saljax predict photos/ --output_dir=out --output=cutout\n"
        "`saljax COMMAND --help` lists a command's flags; `saljax --version` prints the version."
    )


def _format_usage_error(arguments: list[str]) -> str:
    if arguments[0] == "train":
        return "saljax train: specify a method: `saljax train deepshallow` or `saljax train bsfe`."
    if arguments[0].startswith("-"):
        return f"saljax: the command must precede its flags: one of {', '.join(COMMANDS)}."
    suggestion = format_suggestion(arguments[0], COMMANDS, "`saljax {}`")
    return (
        f"saljax: unknown command {arguments[0]!r}{suggestion} `saljax --help` lists the commands."
    )


def main() -> NoReturn:
    """Runs `saljax` or `python -m launch` on `sys.argv`, and exits with the command's status."""
    run_process(dispatch_command)

"""The code shared by all commands: flag parsing, help, logging and the exit status."""

import atexit
import contextlib
import dataclasses
import functools
import gc
import io
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

from absl import flags

from saljax_common.errors import SaljaxError, UsageError
from saljax_common.runtime import files, hosts

from . import caches
from .arguments import parse_arguments, parse_list_flag
from .imports import import_user_code

_LOG_LEVELS = ("error", "warning", "info", "debug")


@dataclasses.dataclass(frozen=True)
class Command:
    """One command. Its module defers slow imports until `run`, so that `--help` is fast.

    Attributes:
        name: The words that follow `saljax` on the command line.
        usage: A one-line summary, then the synopsis and an example.
        define_flags: Defines the command's flags in the given `FlagValues`.
        run: Takes the parsed flags and the positional arguments, and returns the exit status.
        writes_files: Whether the command writes files, and therefore accepts --overwrite.
    """

    name: str
    usage: str
    define_flags: Callable[[flags.FlagValues], None]
    run: Callable[[flags.FlagValues, list[str]], int]
    writes_files: bool = True


def execute_command(command: Command, arguments: Sequence[str]) -> int:
    """Parses the flags of a command, runs it, and prints any error to stderr.

    Args:
        command: The command to run.
        arguments: The command line after the command's name.

    Returns:
        The exit status: 0 for success, 1 for a failure, 2 for a usage error, 130 for an interrupt.

    Raises:
        BrokenPipeError: If the reader of stdout has exited.
    """
    values = flags.FlagValues()
    command.define_flags(values)
    _define_shared_flags(values)
    if command.writes_files:
        help_text = "Replace existing files that saljax cannot regenerate."
        flags.DEFINE_bool("overwrite", False, help_text, values)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # File names may be invalid Unicode.
    try:
        positional_arguments = parse_arguments(values, arguments)
        if values.help:
            flag_help = values.get_help(include_special_flags=False)
            print(command.usage.strip(), flag_help, sep="\n", flush=True)
            return 0
        with _install_log_handlers(command, values):
            for source in parse_list_flag(values, "import"):
                import_user_code(source)
            status = command.run(values, positional_arguments)
            sys.stdout.flush()
            return status
    except BrokenPipeError:
        raise
    except (Exception, KeyboardInterrupt) as error:
        status, message = _describe_error(error)
        _print_to_stderr(f"saljax {command.name}: {message}")
        if not hosts.is_error_synchronized(error):
            os._exit(status)  # JAX's exit barrier would deadlock with hosts that await this one.
        return status


def _describe_error(error: BaseException) -> tuple[int, str]:
    """Returns the exit status and message for `error`: one line, or a traceback for a bug."""
    if isinstance(error, flags.Error | SaljaxError):
        return 2 if isinstance(error, flags.Error | UsageError) else 1, str(error)
    if isinstance(error, KeyboardInterrupt):
        return 130, ": ".join(["interrupted", *error.args]) + "."
    if isinstance(error, OSError):
        prefix = f"{error.filename}: " if error.filename else ""
        return 1, f"{prefix}{error.strerror or error}."
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
        return 1, "out of memory: lower --batch_size or --workers."
    return 1, caches.describe_cache_error(error) or "".join(traceback.format_exception(error))


def main(command: Command) -> NoReturn:
    """Runs `command` as a standalone binary, and exits with its status."""
    run_process(functools.partial(execute_command, command))


def run_process(run: Callable[[Sequence[str]], int]) -> NoReturn:
    """Calls `run` with this process's arguments, and exits with its status."""
    _configure_process()
    status = 141  # 128 + SIGPIPE: the reader of stdout, such as `head`, has exited.
    with contextlib.suppress(BrokenPipeError):
        status = run(sys.argv[1:])
    try:
        sys.stdout.flush()
    except OSError:  # Python would flush again at exit, and print the error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = status or 141
    sys.exit(status)


def _configure_process() -> None:
    """Applies process-wide settings, which a command may change but a library must not."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # The parent process closed the stream.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    caches.configure_caches()
    # Imports create many long-lived objects, so frequent or final garbage collection wastes time.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    # glibc returns a freed block to the OS only if it exceeds 32 MB. Pillow's default 16 MB blocks
    # would stay in the freeing thread's arena, so every thread would retain a large image's memory.
    os.environ.setdefault("PILLOW_BLOCK_SIZE", "128m")
    # OpenBLAS's threads would spin for 2**28 cycles after its import, and after each matmul.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    # Pillow warns about images above 89 megapixels, and about harmless EXIF errors.
    warnings.filterwarnings("ignore", module="PIL")
    logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # Serious errors are also raised.
    logging.captureWarnings(True)
    logging.getLogger("py.warnings").addFilter(caches.CacheWarningFilter())


def _define_shared_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_bool("help", False, "Show this help.", values, short_name="h")
    flags.DEFINE_string("flagfile", None, "A file of flags, one per line.", values)
    help_text = "A module, or a FILE.py, to import first, which registers custom parts."
    flags.DEFINE_multi_string("import", None, help_text, values)
    flags.DEFINE_string("log_dir", None, "A directory for a copy of the log.", values)
    flags.DEFINE_enum(
        "verbosity",
        "info",
        _LOG_LEVELS,
        "The log level.",
        values,
        short_name="v",
        case_sensitive=False,
    )


def _print_to_stderr(text: str) -> None:
    """Prints a line. A log whose reader, such as `tee`, has exited does not stop the command."""
    try:
        print(text, file=sys.stderr, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


class _StderrHandler(logging.Handler):
    """Resolves `sys.stderr` for each record, since a progress bar redirects it while active."""

    def emit(self, record: logging.LogRecord) -> None:
        _print_to_stderr(self.format(record))


@contextlib.contextmanager
def _install_log_handlers(command: Command, values: flags.FlagValues) -> Iterator[None]:
    """Logs to stderr, and to a file in --log_dir if it is set, while the context is active."""
    handlers: list[logging.Handler] = [_StderrHandler()]
    if values.log_dir:
        path = files.to_local_path(values.log_dir) / f"saljax-{command.name.replace(' ', '-')}.log"
        path.parent.mkdir(parents=True, exist_ok=True)
        handlers.append(logging.FileHandler(path, encoding="utf-8", errors="backslashreplace"))
        handlers[-1].setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    logging.getLogger("saljax").setLevel(values.verbosity.upper())
    for handler in handlers:
        logging.root.addHandler(handler)
    try:
        yield
    finally:
        for handler in handlers:
            logging.root.removeHandler(handler)
            handler.close()

"""Write maps, masks, cutouts, overlays, thumbnails or boxes for images or videos.

Usage: saljax predict PATH... --output_dir=DIR [FLAGS]
       saljax predict IMAGE|- --output_file=FILE|- [FLAGS]
       saljax predict VIDEO --output_file=FILE.mp4|.webm|.mov [FLAGS]

Example: saljax predict photos/ --output_dir=out --output=map,cutout
"""

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from absl import flags

from saljax.prediction.options import OUTPUT_OPTIONS, parse_output_options
from saljax.registry import DEFAULT_MODEL
from saljax.video.formats import is_video_job
from saljax_common.errors import SaljaxError, UsageError
from saljax_common.runtime import files, hosts

from . import model_flags
from .command import Command, main
from .predict_video import predict_videos

if TYPE_CHECKING:
    from saljax.prediction.job import PredictionReport
    from saljax.prediction.outputs import OutputOptions
    from saljax_common.inference.model import Model

_STDIN_NAMES = ("-", "/dev/stdin", "/dev/fd/0")
_STDOUT_NAMES = ("-", "/dev/stdout", "/dev/fd/1")


def _define_flags(values: flags.FlagValues) -> None:
    for name, default, help_text in (
        ("output_dir", None, "The output directory. Input subdirectories are mirrored in it."),
        ("model", DEFAULT_MODEL, "A bundled model's name, a model directory or a workdir."),
        ("output_file", None, "The file for a single output of a single image, or - for stdout."),
    ):
        flags.DEFINE_string(name, default, help_text, values)
    define_by_type: dict[type, Callable[..., object]] = {
        str: flags.DEFINE_string,
        float: flags.DEFINE_float,
        bool: flags.DEFINE_bool,
        list: flags.DEFINE_multi_string,
    }
    for option in OUTPUT_OPTIONS:
        define_by_type[option.type](option.name, option.default, option.help, flag_values=values)
    help_text = "Keep existing outputs that have the same input, model and settings."
    flags.DEFINE_bool("resume", False, help_text, values)
    model_flags.define_model_flags(values)


def _run_command(values: flags.FlagValues, paths: list[str]) -> int:
    if not paths or not all(paths):
        raise UsageError("specify an image or a directory: saljax predict photos/ --output_dir=out")
    if bool(values.output_dir) == bool(values.output_file):
        raise UsageError("specify exactly one of --output_dir=DIR and --output_file=FILE.")
    if (name := values.output_file) and (not os.path.basename(name) or os.path.isdir(name)):
        raise UsageError(f"--output_file={name} is a directory: use --output_dir={name}.")
    present_flags = (values[option.name] for option in OUTPUT_OPTIONS)
    option_values = {flag.name: flag.value for flag in present_flags if flag.present}
    if is_video_job(paths, values.output_file or "", values.format):
        report = predict_videos(values, paths, option_values)
        print(_format_summary(report, values.output_file or values.output_dir, "video"))
        return 1 if report.failures else 0
    options = parse_output_options(option_values, file_name=values.output_file or "")
    if values.output_file:
        return _predict_to_file(values, paths, options)
    return _predict_to_directory(values, paths, options)


def _predict_to_directory(
    values: flags.FlagValues, paths: list[str], options: "OutputOptions"
) -> int:
    """Runs the command with --output_dir, and returns its exit status."""
    if any(path in _STDIN_NAMES for path in paths):
        raise UsageError("stdin (-) has no file name to derive outputs from: use --output_file.")
    from saljax.prediction.job import predict_files

    try:
        # The primary host runs the coordination service, so it must not exit before the others.
        with hosts.synchronize_hosts():
            report = predict_files(
                lambda: _load_model(values, options),
                [files.to_local_path(path) for path in paths],
                files.to_local_path(values.output_dir),
                options,
                excluded_file=files.to_local_path(values.hints) if values.hints else None,
                resume=values.resume,
                overwrite=values.overwrite,
                shard=model_flags.get_shard(values),
                batch_size=values.batch_size,
                workers=values.workers,
            )
    except OSError as error:
        raise SaljaxError(
            f"cannot write {error.filename or values.output_dir}: {error.strerror or error}. "
            "Fix the error or choose another --output_dir; --resume keeps the finished outputs."
        ) from error
    except KeyboardInterrupt:
        raise KeyboardInterrupt("rerun with --resume to continue") from None
    print(_format_summary(report, values.output_dir))
    return 1 if report.failures else 0


def _predict_to_file(values: flags.FlagValues, paths: list[str], options: "OutputOptions") -> int:
    """Runs the command with --output_file, and returns its exit status."""
    from saljax.prediction.single_image import predict_single_image

    if len(paths) > 1 or os.path.isdir(paths[0]) or len(options.kinds) > 1:
        raise UsageError("--output_file takes one output kind and one image: use --output_dir.")
    uses_stdin, uses_stdout = paths[0] in _STDIN_NAMES, values.output_file in _STDOUT_NAMES
    if (uses_stdin and sys.stdin.isatty()) or (uses_stdout and sys.stdout.isatty()):
        raise UsageError("- requires a pipe or a redirection, but the stream is a terminal.")
    report = predict_single_image(
        lambda: _load_model(values, options),
        sys.stdin.buffer.read() if uses_stdin else files.to_local_path(paths[0]),
        sys.stdout.buffer if uses_stdout else files.to_local_path(values.output_file),
        options,
        values.overwrite,
    )
    if uses_stdout:
        print(_format_summary(report, "stdout"), file=sys.stderr)
    else:
        print(_format_summary(report, values.output_file))
    return 0


def _load_model(values: flags.FlagValues, options: "OutputOptions") -> "Model":
    """Loads the model, and starts loading the cutouts' other networks on a second thread."""
    model = model_flags.load_model(values.model, values)
    refines_crops = model.make_refinement_stages and options.style.threshold is None
    if "cutout" in options.kinds and refines_crops and not options.style.correction:
        from saljax.rendering.drawing import start_cutout_warm_up

        start_cutout_warm_up(model)
    return model


def _format_summary(report: "PredictionReport", destination: str, noun: str = "image") -> str:
    lines = []
    for heading, paths in (
        ("Read only the first frame of", report.multi_frame_paths),
        ("No object found in", report.empty_paths),
    ):
        if paths:
            lines.append(f"{heading} {_format_count(len(paths))}:")
            lines += [f"  {path}" for path in paths]
    if report.ignored_count:
        lines.append(f"Ignored {_format_count(report.ignored_count)} that saljax wrote.")
    totals = f"{_format_count(report.written_count, noun)} written to {destination}"
    if report.skipped_count:
        totals += f", {report.skipped_count} already done"
    if report.failures:
        totals += f", {len(report.failures)} failed"
    return "\n".join([*lines, f"{totals}."])


def _format_count(count: int, noun: str = "image") -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


COMMAND = Command("predict", __doc__, _define_flags, _run_command)

if __name__ == "__main__":
    main(COMMAND)

"""The part of `saljax predict` that runs if its inputs or its output are videos."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from absl import flags

from saljax.video import formats
from saljax_common.errors import SaljaxError, UsageError
from saljax_common.runtime import files

from . import model_flags

if TYPE_CHECKING:
    from saljax.prediction.job import PredictionReport


def predict_videos(
    values: flags.FlagValues, paths: list[str], option_values: Mapping[str, Any]
) -> "PredictionReport":
    """Writes the outputs of the videos `paths`.

    Args:
        values: The command's flags.
        paths: The input files.
        option_values: The values of the output options that the user set, by name.

    Returns:
        The job's outcome.
    """
    from saljax.video import job

    options = formats.parse_video_options(option_values, values.output_file or "")
    if not (values.output_file or options.format):
        for path in (path for path in paths if not formats.is_video_path(path)):
            raise UsageError(f"{path} is not a video: predict images and videos separately.")
    target = files.to_local_path(values.output_file or values.output_dir)
    sources = [files.to_local_path(path) for path in paths]
    outputs = job.assign_output_paths(sources, target, options, is_file=bool(values.output_file))
    shard_index, shard_count = model_flags.get_shard(values)
    try:
        return job.write_outputs(
            lambda: model_flags.load_model(values.model, values),
            dict(list(outputs.items())[shard_index::shard_count]),
            options,
            resume=values.resume,
            overwrite=values.overwrite,
            batch_size=values.batch_size,
            workers=values.workers,
        )
    except OSError as error:
        raise SaljaxError(f"cannot write {target}: {error.strerror or error}.") from error

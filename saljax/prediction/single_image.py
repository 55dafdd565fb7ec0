"""The job of `saljax predict --output_file`: one input, and one output to a file or a stream."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

from saljax.prediction.job import PredictionReport
from saljax.prediction.outputs import OutputOptions
from saljax_common.errors import UsageError
from saljax_common.imaging import decoding, provenance
from saljax_common.inference.model import Model
from saljax_common.runtime import files


def predict_single_image(
    load_model: Callable[[], Model],
    source: Path | bytes,
    target: Path | IO[bytes],
    options: OutputOptions,
    overwrite: bool = False,
) -> PredictionReport:
    """Predicts one image, and writes one output.

    Args:
        load_model: Returns the model. It is slow, so it is called after the paths are validated.
        source: The image file's content, or its path, which may be a pipe.
        target: A binary stream, or the path of a file, a pipe or a device.
        options: The output options, with exactly one kind.
        overwrite: Whether to replace a file that `provenance.find_conflict` reports.

    Returns:
        A report in which a `bytes` source has the path "-".

    Raises:
        UsageError: If `source` is a device, or if `target` cannot be regenerated and
            `overwrite` is False.
        PictureError: If `source` cannot be decoded, or the output exceeds a size limit.
        OSError: If `target` cannot be written completely.
    """
    path, (kind,) = source if isinstance(source, Path) else Path("-"), options.kinds
    if path.is_char_device():
        raise UsageError(f"{path} is a device, not an image file or a pipe.")
    source = decoding.buffer_source(source)
    source_digest = provenance.hash_source(source)
    if isinstance(target, Path) and not files.is_stream(target):
        provenance.check_replaceable([target], source_digest, overwrite)
    with ThreadPoolExecutor(1) as executor:
        decoding_future = executor.submit(options.preload_image, source)
        model = load_model()
    image = decoding_future.result()
    saliency = model.compute_corrected_state(image)["saliency"]
    content, has_object = options.encode_output(kind, image, saliency, model, source_digest)
    if not isinstance(target, Path):
        files.write_to_stream(target, content)
    elif files.is_stream(target):
        target.write_bytes(content)
    else:
        files.write_bytes(target, content)
    return PredictionReport(
        written_count=1,
        empty_paths=[] if has_object else [path],
        multi_frame_paths=[path] if image.has_more_frames else [],
    )

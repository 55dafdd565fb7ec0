"""Writes and reads TensorFlow Datasets (TFDS) copies of datasets, without TensorFlow."""

import contextlib
import functools
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image
from tensorflow_datasets.core import read_only_builder

from saljax_common import imaging
from saljax_common.datasets import mask_files
from saljax_common.datasets.dataset import Dataset, EncodedMaskDataset
from saljax_common.datasets.directories import open_directory_dataset
from saljax_common.datasets.encodings import RawMask
from saljax_common.errors import PictureError, SaljaxError, UsageError, format_sample_list
from saljax_common.runtime import files, overwrite_guard
from saljax_common.runtime.parallel import map_on_threads
from saljax_common.runtime.progress import track_progress

SPLIT = "train"
_IMAGE_NAMES_KEY = "pictures"  # A stored metadata key, which also identifies saljax's datasets.


class DirectoryBuilder(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """A TFDS builder that copies a `Dataset` into ArrayRecord files."""

    def __init__(self, dataset: Dataset, name: str, version: int, data_dir: str) -> None:
        """Creates the builder.

        Args:
            dataset: The pairs to copy.
            name: The TFDS name, in snake case.
            version: The major version to write.
            data_dir: The TFDS data directory.
        """
        self._dataset = dataset
        self.name = name
        self.VERSION = tfds.core.Version(f"{version}.0.0")
        super().__init__(data_dir=data_dir, file_format="array_record")

    def _info(self) -> tfds.core.DatasetInfo:
        dataset = self._dataset
        features = {
            "id": tfds.features.Text(),
            "image": tfds.features.Image(),
            "mask": tfds.features.Image(shape=(None, None, 1)),
        }
        metadata = {
            "name": dataset.name,
            "fingerprint": dataset.fingerprint,
            "ids": dataset.ids,
            _IMAGE_NAMES_KEY: [dataset.get_image_name(index) for index in range(len(dataset))],
            "unmasked": dataset.unmasked,
            "mask_encoding": dataset.mask_encoding,
        }
        return tfds.core.DatasetInfo(
            builder=self,
            description="Images with masks of their salient objects.",
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", "mask"),
            disable_shuffling=True,
            metadata=tfds.core.MetadataDict(metadata),
        )

    def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
        return {SPLIT: self._generate_examples()}

    def _generate_examples(self) -> Iterator[tuple[int, dict[str, Any]]]:
        failures = []
        examples = map_on_threads(self._encode_example, range(len(self._dataset)))
        for index, example in enumerate(track_progress(examples, len(self._dataset), self.name)):
            if isinstance(example, PictureError):
                failures.append(example)
            elif not failures:
                yield index, example
        if failures:
            raise SaljaxError(
                f"Cannot build the dataset {self.name}; fix or remove these files: "
                f"{format_sample_list(failures)}"
            )

    def _encode_example(self, index: int) -> dict[str, Any] | PictureError:
        source = self._dataset.image(index)
        try:
            mask = self._dataset.read_ground_truth(index, imaging.read_downscaled(source).shape)
            if mask_files.read_geometry(source)[1] is not None:  # TFDS's decoders ignore EXIF.
                source = _encode_png(imaging.read_rgb(source))
        except PictureError as error:
            return error
        example_id = os.fsencode(self._dataset.ids[index])
        return {
            "id": example_id,
            "image": source,
            "mask": _encode_png(np.rint(mask * np.float32(255)).astype(np.uint8)),
        }


class TfdsDataset(EncodedMaskDataset):
    """A dataset that `DirectoryBuilder` wrote. Its records are read from disk on demand."""

    def __init__(self, builder: tfds.core.DatasetBuilder, mask_encoding: str = "auto") -> None:
        """Opens the records of the prepared `builder`.

        Raises:
            UsageError: If `mask_encoding` is neither "auto" nor the one that it was built with.
        """
        self._directory, self._metadata = builder.data_dir, builder.info.metadata
        self.name, self.ids, self.unmasked = map(self._metadata.get, ("name", "ids", "unmasked"))
        decoders = {name: tfds.decode.SkipDecoding() for name in ("image", "mask")}
        self._records = builder.as_data_source(SPLIT, decoders=decoders)
        # An image and its mask share a record, and are requested one after the other.
        self._read_cached_record = functools.lru_cache(16)(self._read_record)
        built_encoding = self._metadata.get("mask_encoding")
        if built_encoding is None:  # An older release's copy may hold inverted masks.
            self.set_mask_encoding(mask_encoding)
        elif mask_encoding in ("auto", built_encoding):  # The records hold decoded masks.
            self.set_mask_encoding("soft" if built_encoding == "soft" else "binary")
            self.mask_encoding = built_encoding
        else:
            raise UsageError(
                f"The TFDS copy of {self.name} has mask_encoding={built_encoding}; build it again "
                f"with `saljax tfds DIRECTORY --mask_encoding={mask_encoding}`."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return _open_version_directory, (self._directory, self.mask_encoding)

    @property
    def fingerprint(self) -> str:
        """See `Dataset.fingerprint`."""
        return f"tfds {self._metadata['fingerprint']}"

    def image(self, index: int) -> bytes:
        """Returns the encoded bytes of image `index`. See `Dataset.image`."""
        return self._read_cached_record(index)["image"]

    def get_image_name(self, index: int) -> str:
        """See `Dataset.get_image_name`."""
        return self._metadata[_IMAGE_NAMES_KEY][index]

    def read_raw_mask(self, index: int) -> RawMask:
        """See `EncodedMaskDataset.read_raw_mask`."""
        return mask_files.read_raw_mask(self._read_cached_record(index)["mask"])

    def _read_record(self, index: int) -> dict[str, bytes]:
        try:
            return self._records[index]
        except RuntimeError as error:
            raise PictureError(f"{self.ids[index]}: the TFDS record is corrupt.") from error


def build_tfds(
    directory: str | os.PathLike[str],
    name: str | None = None,
    data_dir: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    mask_encoding: str = "auto",
) -> str:
    """Copies a dataset directory into TFDS.

    A repeated call does nothing if the files are unchanged, and otherwise adds a new version.

    Args:
        directory: Images and masks in a supported layout.
        name: The dataset's name, which is converted to snake case. Defaults to the directory's.
        data_dir: The TFDS data directory. Defaults to `TFDS_DATA_DIR`, then to
            `~/tensorflow_datasets`.
        overwrite: Whether to add a version to a dataset of that name that saljax did not build.
        mask_encoding: How the directory's masks are read, as for `open_dataset`.

    Returns:
        The `tfds:NAME` address that `open_dataset` accepts.

    Raises:
        UsageError: If `directory` is not a dataset, or `name` is invalid or belongs to a dataset
            that saljax did not build.
        SaljaxError: If a file cannot be decoded, or `data_dir` cannot be written.
    """
    dataset = open_directory_dataset(directory, mask_encoding=mask_encoding)
    dataset.name = name or dataset.name
    name = _to_snake_case(dataset.name)
    if not name[:1].isalpha():
        raise UsageError(
            f"A TFDS name must start with a Latin letter, got {name!r}: pass another name."
        )
    address = f"tfds:{os.path.join(os.path.abspath(data_dir), name) if data_dir else name}"
    data_dir = _resolve_data_dir(data_dir)
    latest_builder = _find_builder(name, data_dir)
    metadata = (latest_builder and latest_builder.info.metadata) or {}
    is_replaceable = not latest_builder or _IMAGE_NAMES_KEY in metadata
    overwrite_guard.check_replaceable([Path(data_dir, name)], lambda _: is_replaceable, overwrite)
    built_version = metadata.get("fingerprint"), metadata.get("mask_encoding", "binary")
    if built_version == (dataset.fingerprint, dataset.mask_encoding):
        return address
    version = latest_builder.version.major + 1 if latest_builder else 1
    builder = DirectoryBuilder(dataset, name, version, data_dir)
    tfds.disable_progress_bar()
    with contextlib.redirect_stdout(io.StringIO()):  # TFDS prints misleading download messages.
        offline_config = tfds.download.DownloadConfig(try_download_gcs=False)
        try:
            builder.download_and_prepare(download_config=offline_config)
        except RuntimeError as error:  # ArrayRecord raises this when the disk is full.
            cause = str(error).partition("\n")[0]
            raise SaljaxError(f"Cannot write to {data_dir}: {cause}") from error
    return address


def open_tfds(address: str, mask_encoding: str = "auto") -> TfdsDataset:
    """Opens a dataset that `build_tfds` wrote. Nothing is downloaded.

    Args:
        address: `NAME`, `NAME:VERSION` or `DATA_DIR/NAME`.
        mask_encoding: "auto", or the encoding that it was built with.

    Returns:
        The requested version, by default the latest.

    Raises:
        UsageError: If the dataset does not exist, or saljax did not build it.
    """
    data_dir, versioned_name = os.path.split(os.path.expanduser(address))
    name, colon, version = versioned_name.partition(":")
    builder = _find_builder(_to_snake_case(name) + colon + version, _resolve_data_dir(data_dir))
    if builder is None:
        raise UsageError(
            f"No TFDS dataset {address!r}: build it with `saljax tfds DIRECTORY`, or set "
            "TFDS_DATA_DIR to the directory that contains it."
        )
    if _IMAGE_NAMES_KEY not in (builder.info.metadata or {}):
        raise UsageError(
            f"tfds:{address} was not built by `saljax tfds`: build it from a directory."
        )
    return TfdsDataset(builder, mask_encoding)


def _open_version_directory(directory: str, mask_encoding: str) -> TfdsDataset:
    return TfdsDataset(tfds.builder_from_directory(directory), mask_encoding)


def _resolve_data_dir(data_dir: str | os.PathLike[str] | None) -> str:
    # TFDS itself reads TFDS_DATA_DIR only once, on import.
    data_dir = data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    return os.path.abspath(files.to_local_path(data_dir))


def _find_builder(name: str, data_dir: str) -> tfds.core.DatasetBuilder | None:
    try:
        return read_only_builder.builder_from_files(name, data_dir=data_dir)
    except tfds.core.DatasetNotFoundError:
        return None
    except ValueError as error:
        raise UsageError(f"tfds:{name}: {str(error).splitlines()[0]}") from error


def _to_snake_case(name: str) -> str:
    return re.sub("[^a-z0-9]+", "_", name.lower()).strip("_")


def _encode_png(array: np.ndarray) -> bytes:
    content = io.BytesIO()
    Image.fromarray(array).save(content, "png")
    return content.getvalue()

"""The flags that describe a dataset's layout and masks, shared by `train` and `evaluate`."""

from typing import TYPE_CHECKING

from absl import flags

from saljax_common.errors import UsageError

from .arguments import parse_list_flag

if TYPE_CHECKING:
    from saljax_common.datasets import Dataset


def define_mask_encoding_flag(values: flags.FlagValues) -> None:
    """Defines --mask_encoding in `values`."""
    flags.DEFINE_enum(
        "mask_encoding",
        "auto",
        ["auto", "binary", "labels", "soft", "inverted"],
        "Which mask values are salient: those above 128, all labels but 0 and 255, the values as "
        "they are, or dark ones. auto decides between the first two for each dataset.",
        values,
    )


def define_dataset_flags(values: flags.FlagValues) -> None:
    """Defines in `values` the flags that accompany the multi-string flag --dataset."""
    define_mask_encoding_flag(values)
    flags.DEFINE_string("image_dir", None, "With --mask_dir, a dataset in any layout.", values)
    flags.DEFINE_string("mask_dir", None, "The masks of --image_dir, paired by stem.", values)
    help_text = "A file of the ids to use, one per line, of --mask_dir or of the only --dataset."
    flags.DEFINE_string("ids", None, help_text, values)


def has_dataset(values: flags.FlagValues) -> bool:
    """Returns whether the parsed flags `values` specify any dataset."""
    return bool(values.dataset or values.image_dir or values.mask_dir)


def open_datasets(values: flags.FlagValues, need_pictures: bool = True) -> list["Dataset"]:
    """Opens each --dataset, and then the dataset of --image_dir and --mask_dir.

    Args:
        values: The parsed flags.
        need_pictures: If False, a dataset may have only masks.

    Raises:
        UsageError: If a dataset is invalid, or --ids could apply to several.
    """
    from saljax_common.datasets import open_dataset

    arguments: list[dict] = [{"source": source} for source in parse_list_flag(values, "dataset")]
    if values.image_dir is not None or values.mask_dir is not None:
        arguments.append({"image_dir": values.image_dir, "mask_dir": values.mask_dir})
    elif values.ids is not None and len(arguments) > 1:
        raise UsageError("--ids applies to one dataset: pass one --dataset, or --mask_dir.")
    arguments[-1]["ids"] = values.ids
    return [
        open_dataset(**options, need_pictures=need_pictures, mask_encoding=values.mask_encoding)
        for options in arguments
    ]

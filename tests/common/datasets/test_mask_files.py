import imagecodecs
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from saljax_common.datasets import mask_files, open_dataset
from saljax_common.errors import PictureError, UsageError
from tests.dataset_files import IMAGE, MASK, encode_low_depth_png, make_orientation_exif, save_array

MASK_1 = MASK.astype(np.uint8)
MASK_255, ALL_255 = MASK_1 * 255, np.full_like(MASK_1, 255)
LABELS = MASK_1 * np.where(np.arange(32) < 16, 1, 2).astype(np.uint8)
OUTLINE = ndimage.binary_dilation(MASK) & ~MASK
VOID_COLOR = (224, 224, 192)
SOFT = ndimage.gaussian_filter(MASK.astype(float), 3)
SOFT /= SOFT.max()
ANTIALIASED = MASK + OUTLINE * IMAGE[..., 0] / 255


def make_palette_image(*colors, labels=MASK_1):
    image = Image.fromarray(labels.astype(np.uint8))
    image.putpalette([value for color in colors for value in color])
    return image


def round_trip_masks(directory, masks, **options):
    """Writes `masks` as one dataset, and returns them as that dataset binarizes them."""
    for name, content in masks.items():
        if isinstance(content, bytes):
            directory.joinpath(name).write_bytes(content)
        else:
            save_array(directory / name, content)
    save_array(directory / "zz empty.png", 0 * MASK_1)
    dataset = open_dataset(directory, need_pictures=False, **options)
    assert dataset.mask_encoding == "inverted" or not dataset.mask(len(masks)).any()
    return [dataset.mask(index) for index in range(len(masks))]


VOC_PALETTE = (0, 0, 0), (64, 0, 0), (192, 128, 128), VOID_COLOR
MASKS = {
    "1-bit.png": MASK,
    "0-255.png": MASK_255,
    "0-1.png": MASK_1,
    "agreement.png": np.where(MASK, 129, 128).astype(np.uint8),
    "16-bit.png": MASK_1 * np.uint16(65535),
    "16-bit 0-1.png": MASK_1.astype(np.uint16),
    "float.tif": MASK_1.astype(np.float32),
    "float past 1.tif": MASK_1 * np.float32(1.0001),
    "float labels.tif": LABELS.astype(np.float32),
    "lossy.jpg": MASK_255,
    "rgb.bmp": np.dstack([MASK_255] * 3),
    "rgb 0-1.png": np.dstack([MASK_1] * 3),
    "red labels.png": np.dstack([LABELS, 0 * MASK_1, 0 * MASK_1]),
    "dark and bright red.png": make_palette_image((0, 0, 0), (1, 0, 0), (200, 0, 0), labels=LABELS),
    "speck.png": np.where(np.add.outer(np.arange(24) // 2, np.arange(32) // 8), MASK_255, 12),
    "antialiased label.png": np.uint8(100 * MASK + OUTLINE * (IMAGE[..., 0] // 6)),
    "red.png": np.dstack([MASK_255, 0 * MASK_1, 0 * MASK_1]),
    "palette.png": make_palette_image((0, 0, 0), (255, 255, 255)),
    "no colors.png": make_palette_image((0, 0, 0), (0, 0, 0)),
    "opaque.png": np.dstack([MASK_255, ALL_255]),
    "white on transparent.png": np.dstack([ALL_255, MASK_255]),
    "black on transparent.png": np.dstack([0 * MASK_1, MASK_255]),
    "gray and alpha.png": np.dstack([MASK_255, MASK_255]),
    "cutout.png": np.dstack([IMAGE, MASK_255]),
    "labels.png": LABELS,
    "labels and void.png": np.where(OUTLINE, 255, 7 * LABELS).astype(np.uint8),
    "many labels.png": MASK_1 * (np.arange(24)[:, None] * 7 % 11 * 9 + 1).astype(np.uint8),
    "0-38.png": 38 * MASK_1,
    "0-38-75.png": np.uint8([0, 38, 75])[LABELS],
    "0-128.png": 128 * MASK_1,
    "0-4095.png": MASK_1 * np.uint16(4095),
    "0-38 lossy.jpg": 38 * MASK_1,
    "0-128 lossy.jpg": 128 * MASK_1,
    "2-bit.png": encode_low_depth_png(MASK_1, 2),
    "16-bit rgb 0-1.png": imagecodecs.png_encode(np.dstack([MASK_1] * 3).astype(np.uint16)),
    "voc.png": make_palette_image(*VOC_PALETTE, labels=LABELS + 3 * OUTLINE),
    "voc as rgb.png": make_palette_image(*VOC_PALETTE, labels=LABELS + 3 * OUTLINE).convert("RGB"),
    "voc gray.png": make_palette_image(
        (0, 0, 0), (128, 128, 128), VOID_COLOR, labels=MASK_1 + 2 * OUTLINE
    ),
    "red on white.png": make_palette_image((255, 255, 255), (255, 0, 0)),
    "colors on white.png": make_palette_image(
        (255, 255, 255), (255, 255, 0), (0, 0, 90), labels=LABELS
    ),
}


@pytest.mark.parametrize("name", MASKS)
def test_every_mask_encoding_decodes_to_the_same_mask(tmp_path, name):
    np.testing.assert_array_equal(round_trip_masks(tmp_path, {name: MASKS[name]})[0], MASK)


@pytest.mark.parametrize("max_label", [1, 2])
def test_small_labels_survive_jpeg_compression(tmp_path, max_label):
    upscaled_labels = np.kron(np.minimum(LABELS, max_label), np.ones((11, 11), np.uint8))
    (mask,) = round_trip_masks(tmp_path, {"a.jpg": upscaled_labels})
    assert np.mean(mask != (upscaled_labels > 0)) < 0.01


@pytest.mark.parametrize(
    ("graded_mask", "low_valued_mask"),
    [
        (255 * SOFT, 100 * SOFT),
        (255 * SOFT, 60 * MASK_1),
        (MASK_255 + 128 * OUTLINE, 128 * MASK_1),
        (255 * ANTIALIASED, 100 * ANTIALIASED),
        (np.uint8([0, 85, 255])[LABELS], 85 * MASK_1),
    ],
)
def test_low_valued_mask_is_empty_in_a_graded_dataset(tmp_path, graded_mask, low_valued_mask):
    masks = np.uint8(low_valued_mask), np.uint8(graded_mask)
    low_valued_result, graded_result = round_trip_masks(
        tmp_path, dict(zip(("a.png", "b.png"), masks, strict=True))
    )
    assert not low_valued_result.any()
    np.testing.assert_array_equal(graded_result, masks[1] > 128)


def test_noise_is_empty_in_a_binary_dataset(tmp_path):
    masks = {
        "a.png": IMAGE[..., 0] % 2,
        "b.png": IMAGE[..., 0] % 4,
        "c.png": MASK_255,
        "d.png": ALL_255 // 80,
    }
    expected = [0 * MASK, 0 * MASK, MASK, 0 * MASK]
    np.testing.assert_array_equal(round_trip_masks(tmp_path, masks), expected)


def test_objects_may_be_1_in_some_masks_and_255_in_others(tmp_path):
    masks = round_trip_masks(tmp_path, {"a.png": MASK_1, "b.png": MASK_255})
    np.testing.assert_array_equal(masks, [MASK, MASK])


@pytest.mark.parametrize("encoding", ["binary", "soft"])
def test_value_1_is_white_only_if_no_mask_has_a_higher_value(tmp_path, encoding):
    (mask,) = round_trip_masks(tmp_path, {"a.png": MASK_1}, mask_encoding=encoding)
    np.testing.assert_array_equal(mask, MASK)
    masks = {"a.png": MASK_1, "b.png": MASK_255}
    assert round_trip_masks(tmp_path, masks, mask_encoding=encoding)[0].max() < 0.01


@pytest.mark.parametrize(
    ("odd_mask", "is_odd_mask_object"), [(np.uint8(255 * SOFT), SOFT >= 1 / 255), (MASK_255, MASK)]
)
def test_mixed_masks_are_refused_unless_the_encoding_is_stated(
    tmp_path, odd_mask, is_odd_mask_object
):
    masks = {"a.png": 60 * MASK_1, "b.png": 60 * MASK_1, "odd.png": odd_mask}
    with pytest.raises(UsageError, match=r"mixed: .*[ab]\.png .*odd\.png .*--mask_encoding"):
        round_trip_masks(tmp_path, masks)
    labels = round_trip_masks(tmp_path, masks, mask_encoding="labels")
    np.testing.assert_array_equal(labels, [MASK, MASK, is_odd_mask_object])
    binary = round_trip_masks(tmp_path, masks, mask_encoding="binary")
    np.testing.assert_array_equal(binary, [0 * MASK, 0 * MASK, odd_mask > 128])


@pytest.mark.parametrize("masks", [(MASK_255, 60 * MASK_1), (60 * MASK_1, MASK_255)])
def test_mask_outside_the_sample_is_checked_when_it_is_read(tmp_path, monkeypatch, masks):
    monkeypatch.setattr("saljax_common.datasets.dataset.MAX_SAMPLED_MASKS", 1)
    for name, mask in zip("ab", masks, strict=True):
        save_array(tmp_path / f"{name}.png", mask)
    dataset = open_dataset(tmp_path, need_pictures=False)
    np.testing.assert_array_equal(dataset.mask(0), MASK)
    with pytest.raises(UsageError, match=r"mixed: .*b\.png .*a\.png .*--mask_encoding"):
        dataset.mask(1)


def test_void_is_decided_by_the_dataset_not_by_its_area(tmp_path):
    mostly_void = np.where(MASK, 2, 255).astype(np.uint8)
    mostly_void[0] = 0
    masks = round_trip_masks(tmp_path, {"a.png": mostly_void, "b.png": LABELS})
    np.testing.assert_array_equal(masks, [MASK, MASK])


def test_black_objects_on_white_are_refused_unless_the_encoding_is_stated(tmp_path):
    masks = {"a.png": ~MASK_255, "b.png": ~MASK}
    with pytest.raises(UsageError, match=r"border, such as .*[ab]\.png.*--mask_encoding=inverted"):
        round_trip_masks(tmp_path, masks)
    for encoding, expected in {"inverted": MASK, "binary": ~MASK}.items():
        actual = round_trip_masks(tmp_path, masks, mask_encoding=encoding)
        np.testing.assert_array_equal(actual, [expected] * 2)


def test_soft_masks_keep_their_values(tmp_path):
    alpha = np.uint8(100 * SOFT)
    masks = {"a.png": alpha, "b.png": alpha * np.uint16(257), "c.png": np.dstack([IMAGE, alpha])}
    for mask in round_trip_masks(tmp_path, masks, mask_encoding="soft"):
        assert mask.dtype == np.float32
        np.testing.assert_allclose(mask, alpha / 255, rtol=1e-6)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (np.uint8(100 * SOFT), "is soft"),
        (LABELS + 1, "has labels, but no 0"),
        (np.roll(MASK_255, 12, 0) + (LABELS == 1), "has both low-valued labels and a larger white"),
    ],
)
def test_ambiguous_dataset_error_names_a_file_and_the_flag(tmp_path, content, message):
    with pytest.raises(UsageError, match=rf"a\.png {message}.*--mask_encoding"):
        round_trip_masks(tmp_path, {"a.png": content})


def test_read_raw_mask_applies_exif_orientation(tmp_path):
    path = save_array(tmp_path / "a.png", np.rot90(MASK_255, 2), exif=make_orientation_exif(3))
    np.testing.assert_array_equal(mask_files.read_raw_mask(str(path)).pixels, MASK_255)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (make_palette_image((68, 1, 84), (253, 231, 37)), "no black or white background"),
        (
            make_palette_image((255, 255, 255), (255, 0, 0), (0, 0, 0), labels=LABELS),
            "black and white",
        ),
        (np.dstack([MASK_255, ~MASK_255]), "without alpha"),
    ],
)
def test_uninterpretable_mask_raises_picture_error(tmp_path, content, message):
    save_array(tmp_path / "a.png", content)
    with pytest.raises(PictureError, match=rf"a\.png: .*{message}"):
        open_dataset(tmp_path, need_pictures=False).mask(0)


def test_png_mask_with_any_flipped_bit_raises_picture_error(tmp_path):
    content = save_array(tmp_path / "a.png", MASK_255).read_bytes()
    for offset, bit in np.ndindex(len(content) - 12, 8):  # The last 12 bytes are the IEND chunk.
        corrupt_content = bytearray(content)
        corrupt_content[offset] ^= 1 << bit
        with pytest.raises(PictureError):
            mask_files.read_raw_mask(bytes(corrupt_content))


def test_read_map_preserves_values_at_every_bit_depth(tmp_path):
    for gray in (IMAGE[..., 0], IMAGE[..., 0] // 20):
        encodings = [gray, np.dstack([gray] * 3), gray * np.uint16(257), gray / np.float32(254.98)]
        for content in encodings:
            path = save_array(tmp_path / "a.tif", content)
            np.testing.assert_array_equal(mask_files.read_map(str(path)), gray)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (IMAGE, "must be grayscale"),
        (np.float32(8 * SOFT - 4), "range from -4"),
        (np.float32(SOFT * np.nan), "nan"),
    ],
)
def test_read_map_rejects_color_and_out_of_range_values(tmp_path, content, message):
    with pytest.raises(PictureError, match=message):
        mask_files.read_map(str(save_array(tmp_path / "a.tif", content)))

import numpy as np
import pytest
from PIL import Image
from scipy.sparse import csgraph
from skimage import color, data

from deepshallow_jax.background_detection import inside_frame, rbd
from saljax_common.errors import UsageError
from saljax_common.superpixels import adjacency, slic

FULL_IMAGE_SLICES = (slice(None), slice(None))


def make_disc_image_and_mask(height, width):
    y, x = np.ogrid[:height, :width]
    mask = np.hypot(y - height / 2, x - width / 2) < min(height, width) / 4
    return np.where(mask[..., None], np.uint8([220, 40, 30]), np.uint8([40, 110, 60])), mask


def compute_reference_rbd(rgb):
    """Evaluates the formulas of docs/superpixels.md in float64, with SciPy's shortest paths."""

    def apply_gaussian(distance, sigma):
        return np.where(distance > 3 * sigma, 0, np.exp(-(distance**2) / (2 * sigma**2)))

    def normalize_min_max(values):
        return (values - values.min()) / np.ptp(values)

    def compute_within_class_variance(threshold):
        classes = fg[fg < threshold], fg[fg >= threshold]
        return sum(values.var() * len(values) for values in classes)

    labels = slic(rgb, round(rgb[..., 0].size / 600), 20)
    masks = [labels == label for label in range(labels.max() + 1)]
    lab = color.rgb2lab(np.array([rgb[mask].mean(0) / 255 for mask in masks]))
    centers = np.array([np.argwhere(mask).mean(0) / labels.shape for mask in masks])
    c, p = (np.linalg.norm(points[:, None] - points, axis=-1) for points in (lab, centers))
    is_on_border = np.array([mask.sum() > mask[8:-8, 8:-8].sum() for mask in masks])
    is_adjacent, is_border_pair = adjacency(labels), np.outer(is_on_border, is_on_border)
    hop_counts = csgraph.shortest_path(is_adjacent, unweighted=True)

    m1, m2 = (np.mean([c[i, hop_counts[i] == n].min() for i in range(len(c))]) for n in (1, 2))
    top_distance = np.sort(c[is_adjacent])[-round(is_adjacent.sum() / 100) :].mean()
    costs = np.where(is_adjacent | is_border_pair, np.maximum(0, c - m2), np.inf)
    geodesic = csgraph.shortest_path(csgraph.csgraph_from_dense(costs, null_value=np.inf))
    membership = apply_gaussian(geodesic, max(5, min(10, 3 * m1, top_distance / 10)))
    connectivity = membership[:, is_on_border].sum(1) / np.sqrt(membership.sum(1))
    bg = 1 - np.exp(-(connectivity**2) / 2)
    fg = normalize_min_max((c * apply_gaussian(p, 0.4)) @ bg)
    fg[fg < min(np.unique(fg)[1:], key=compute_within_class_variance)] = 0
    is_linked = (hop_counts <= 2) | is_border_pair
    weights = apply_gaussian(c, min(3 * m1, top_distance / 5, 20)) * is_linked + 0.1 * is_adjacent
    diagonal = weights.sum(1) + 5 * np.where(connectivity > 3, 1000, bg) + fg
    return normalize_min_max(np.linalg.solve(np.diag(diagonal) - weights, fg))[labels]


@pytest.mark.parametrize("load_image", [data.astronaut, data.chelsea, data.coffee])
def test_rbd_matches_reference_formulas(load_image):
    rgb = np.asarray(Image.fromarray(load_image()).resize((400, 300)))
    np.testing.assert_allclose(rbd(rgb), compute_reference_rbd(rgb), atol=2e-3)


@pytest.mark.parametrize("shape", [(32, 32), (300, 400), (1500, 1000)])
def test_rbd_segments_disc_at_any_image_size(shape):
    rgb, mask = make_disc_image_and_mask(*shape)
    saliency = rbd(rgb)
    assert saliency.dtype == np.float32
    assert saliency.flags.writeable
    assert np.abs(saliency - mask).mean() < 0.02


@pytest.mark.parametrize("shape", [(1, 1), (1, 2), (2, 2), (1, 500), (5000, 1), (7, 3), (300, 400)])
def test_rbd_handles_degenerate_shapes_and_uniform_images(shape):
    noise = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    with np.errstate(divide="raise", invalid="raise", over="raise"):
        saliency = rbd(noise)
        assert saliency.shape == shape
        assert 0 <= saliency.min() <= saliency.max() <= 1
        assert not rbd(np.full_like(noise, 200)).any()
        assert not rbd(200 + noise // 128).any()


@pytest.mark.parametrize("frame_widths", [(20, 20), (20, 0), (0, 20)])
def test_rbd_crops_frame(frame_widths):
    rgb, mask = make_disc_image_and_mask(240, 320)
    padding = [(width, width) for width in frame_widths]
    framed = np.pad(rgb, [*padding, (0, 0)], constant_values=255)
    assert np.abs(rbd(framed) - np.pad(mask, padding)).mean() < 0.01
    interior = framed[inside_frame(framed)]
    assert (interior < 255).all()
    assert interior.size > 0.98 * rgb.size


def test_horizon_and_texture_are_not_detected_as_frames():
    rgb, _ = make_disc_image_and_mask(240, 320)
    rgb[:20] = 255
    assert inside_frame(rgb) == FULL_IMAGE_SLICES
    noise = np.random.default_rng(0).integers(0, 256, rgb.shape, np.uint8)
    assert inside_frame(noise) == FULL_IMAGE_SLICES


def test_rbd_matches_published_mae_on_ecssd(benchmark_directory):
    errors = []
    for path in sorted(benchmark_directory.glob("ECSSD/images/*.jpg")):
        mask = Image.open(benchmark_directory / "ECSSD" / "masks" / f"{path.stem}.png").convert("L")
        saliency = rbd(np.asarray(Image.open(path).convert("RGB")))
        errors.append(np.abs(saliency - (np.asarray(mask) > 128)).mean())
    assert np.mean(errors) == pytest.approx(0.1739, abs=0.005)


@pytest.mark.parametrize("rgb", [np.zeros((9, 9, 3)), np.zeros((9, 9, 4), np.uint8), "cat.jpg"])
def test_rbd_rejects_input_other_than_uint8_rgb(rgb):
    with pytest.raises(UsageError, match="uint8 RGB"):
        rbd(rgb)


@pytest.mark.parametrize("name", rbd.__kwdefaults__)
def test_each_keyword_argument_changes_map_and_is_validated(name):
    rgb = data.astronaut()[::2, ::2]
    modified_map = rbd(rgb, **{name: (rbd.__kwdefaults__[name] or 40) / 2})
    assert np.abs(modified_map - rbd(rgb)).max() > 0.01
    with pytest.raises(UsageError, match=name):
        rbd(rgb, **{name: -1})

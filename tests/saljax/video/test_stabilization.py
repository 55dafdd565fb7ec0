import numpy as np
from scipy import ndimage

from saljax.rendering.style import Style
from saljax.video.stabilization import MapStabilizer

SHAPE = (160, 160)
Y, X = np.indices(SHAPE)


def make_texture(seed):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=SHAPE), 2)
    return np.dstack(3 * [(128 + 300 * noise).clip(0, 255).astype(np.uint8)])


def make_disc(x, radius=20):
    return np.clip((radius - np.hypot(Y - 80, X - x)) / 3 + 0.5, 0, 1).astype(np.float32)


def filter_maps(frames, maps, **options):
    stabilizer = MapStabilizer(Style(**options), SHAPE)
    pairs = enumerate(zip(frames, maps, strict=True))
    return np.array([stabilizer.filter_map(*pair, index / 5) for index, pair in pairs])


def test_flicker_is_halved_on_a_moving_object_without_lag():
    background, texture, rng = make_texture(0), make_texture(1), np.random.default_rng(0)
    expected = np.array([make_disc(40 + 4 * index) for index in range(16)])
    frames = [
        np.where(disc[..., None] > 0.5, np.roll(texture, 4 * index, 1), background)
        for index, disc in enumerate(expected)
    ]
    maps = np.array([make_disc(40 + 4 * index, rng.normal(20, 1)) for index in range(16)])
    filtered = filter_maps(frames, maps)

    def measure_flicker(maps):
        return np.abs(maps[1:] - np.roll(maps[:-1], 4, 2)).mean()

    assert measure_flicker(filtered) < 0.5 * measure_flicker(maps)
    assert np.abs(filtered - expected).mean() < np.abs(maps - expected).mean()


def test_brief_switch_of_objects_is_ignored_and_a_lasting_one_is_followed():
    left, right = make_disc(40), make_disc(120)
    maps = 6 * [left] + 3 * [right] + 3 * [left] + 12 * [right]
    filtered = filter_maps(len(maps) * [make_texture(0)], maps)
    assert np.abs(filtered[:12] - left).max() < 0.01
    assert np.array_equal(filtered[-1, 80, [40, 120]] > 0.5, [False, True])


def test_scene_cut_resets_the_state():
    frames = np.array(5 * [make_texture(0)] + [make_texture(1)])
    frames[:, :20] = frames[:, -20:] = 0  # A letterbox.
    filtered = filter_maps(frames, 5 * [make_disc(40)] + [make_disc(60)])
    np.testing.assert_array_equal(filtered[-1], make_disc(60))


def test_keep_follows_its_object_when_another_grows_larger():
    maps = [make_disc(40) + make_disc(120, radius) for radius in range(14, 34, 2)]
    filtered = filter_maps(len(maps) * [make_texture(0)], maps, keep="largest")
    assert (filtered[:, 80, 40] > 0.9).all() and not filtered[:, 80, 120].any()

import numpy as np
from PIL import Image

from saljax_common.synthetic import samples


def test_reflection_is_drawn_below_the_object_and_labeled_as_background():
    layer = Image.new("RGBA", (100, 200))
    layer.paste("red", (30, 40, 70, 160))
    layer.paste("blue", (30, 100, 70, 160))
    for seed in range(10):
        background = Image.new("RGB", layer.size)
        result = samples._draw_reflection(np.random.default_rng(seed), background, layer)
        left, top, right, bottom = result.getbbox()
        assert np.asarray(result.getchannel("A"))[top:bottom, left:right].min() == 255
        column = np.asarray(background)[:, (left + right) // 2]
        red, _, blue = column[bottom + 6]
        assert red == 0 and 20 < blue < 200  # The object's blue base is nearest, and faded.
        assert not column[: bottom - 10].any()

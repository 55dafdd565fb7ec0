import numpy as np
import pytest

import bsfe_jax
import deepshallow_jax
import saljax
from bsfe_jax import hierarchy
from tests.images import make_disc_alpha, make_disc_image

GROUND_TRUTH = make_disc_alpha() > 0.5
MAP_CONSUMERS = {
    "mask": saljax.mask,
    "cutout": lambda values: saljax.cutout(make_disc_image(), values),
    "score": lambda values: saljax.score(values, GROUND_TRUTH, "raw"),
    "mssf": lambda values: deepshallow_jax.mssf(make_disc_image(), values),
    "bsfe": lambda values: hierarchy.superpixel_mask(bsfe_jax.segment(make_disc_image()), values),
}


@pytest.mark.parametrize("consume_map", MAP_CONSUMERS.values(), ids=MAP_CONSUMERS)
def test_public_functions_accept_and_reject_the_same_map_encodings(consume_map):
    expected = consume_map(GROUND_TRUTH.astype(np.float32))
    for values in (
        GROUND_TRUTH,
        GROUND_TRUTH.astype(np.uint8),
        GROUND_TRUTH * np.uint8(255),
        GROUND_TRUTH[..., None] * 1.0001,
    ):
        np.testing.assert_equal(consume_map(values), expected)
    for values in (GROUND_TRUTH * 9.0, GROUND_TRUTH * np.nan, make_disc_image()):
        with pytest.raises(saljax.UsageError, match="Pass a"):
            consume_map(values)

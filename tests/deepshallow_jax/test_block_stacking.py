import jax
import numpy as np

from deepshallow_jax import Dinov2
from deepshallow_jax.block_stacking import stack_blocks
from deepshallow_jax.pruned_units import remove_pruned_units


def test_stacked_blocks_give_the_same_features_with_pruning_and_merging():
    rng, network = np.random.default_rng(0), Dinov2(64, depth=8, heads=1, merged_fraction=0.4)
    image = rng.normal(size=(2, 42, 42, 3)).astype(np.float32)
    shapes = jax.eval_shape(network.init, jax.random.key(0), image)["params"]
    backbone = jax.tree.map(lambda x: rng.normal(0, 0.2, x.shape).astype(np.float32), shapes)
    backbone["block7"]["fc2"]["kernel"][:100] = 0
    params = remove_pruned_units({"backbone": backbone})
    stacked = stack_blocks(params)["backbone"]
    assert {name: stacked[name]["scale1"].shape for name in stacked if "block" in name} == {
        "block0": (4, 64),
        "block4": (3, 64),
        "block7": (64,),
    }
    apply = jax.jit(network.apply)
    expected = apply({"params": params["backbone"]}, image)
    np.testing.assert_allclose(apply({"params": stacked}, image), expected, atol=1e-5)

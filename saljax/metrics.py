"""MAE, F-measure, E-measure and S-measure of one image, as pure JAX functions.

Each maps `(map, mask, valid=None)` to a scalar, supports `jit`, `vmap`, `pmap` and `grad`, and does
not normalize the map. On 8-bit maps they agree with `saljax.score(..., protocol="raw")`.
"""

from saljax_common.metrics.pure import e_measure, f_measure, mae, s_measure

__all__ = ["e_measure", "f_measure", "mae", "s_measure"]

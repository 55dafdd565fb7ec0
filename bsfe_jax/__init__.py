"""BSFE (Yan et al., 2016): background search, then hierarchical foreground estimation.

`bsfe_jax.autoencoder`, BS-SAE and FE-SAE are pure functions that support `jit`, `vmap` and `grad`.
`estimate_foreground`, the segmentation and the normalized cut take NumPy arrays on the host.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

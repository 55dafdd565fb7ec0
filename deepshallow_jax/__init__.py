"""Deep-Shallow (Zhang et al., 2017): a deep network, RBD, a shallow net and superpixel fusion.

The Flax modules and the loss are pure, and support `jit`, `vmap`, `pmap` and `grad`. RBD and MSSF
run on the host, on NumPy arrays.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

"""Salient object detection in JAX: predict, train and evaluate.

>>> import saljax
>>> saliency = saljax.load()("cat.jpg")  # float32 [H, W] in [0, 1]
"""

from typing import Any

import lazy_loader

import saljax_common

_import_attribute, _, _stub_names = lazy_loader.attach_stub(__name__, __file__)
__all__ = sorted([*_stub_names, *saljax_common.__all__])


def __getattr__(name: str) -> Any:
    """Imports the public name `name` on first use, from this package or from `saljax_common`."""
    if name in saljax_common.__all__:
        return getattr(saljax_common, name)
    return _import_attribute(name)


def __dir__() -> list[str]:
    return list(__all__)

"""A user's own Flax network as a method: its settings, its model and its training task."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

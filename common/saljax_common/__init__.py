"""What a method's package needs, and knows neither paper. Users reach it through `saljax`."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

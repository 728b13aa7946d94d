"""A batteries-included agent. Names load on first use, so the terminal client starts without the runtime."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

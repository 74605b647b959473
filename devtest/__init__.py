"""Write a test once, run it on every device, dtype and operator, and trust the verdict.

Every public name is listed in ``__init__.pyi`` and loaded on first use.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

"""Measure which parts of an LLM agent's context the model still depends on.

The public names are listed in `__init__.pyi`. Each is imported on first use, so `import planlens` is quick.
"""

import lazy_loader

from planlens.version import __version__ as __version__

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("__version__")

"""Find the best way to split training over GPUs, and predict step time and memory."""

import lazy_loader

from shardwright.version import VERSION

__version__ = VERSION

# __init__.pyi lists the public names. Each is imported on first use, so that a command starts fast.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

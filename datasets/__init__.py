"""Stores of slices: importing scans, and reading batches."""

import lazy_loader

# The names are listed in __init__.pyi and load on first use, so that commands start fast.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

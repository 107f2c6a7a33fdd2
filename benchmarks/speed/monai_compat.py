"""Imports MONAI on any supported torch. Import this module before any `monai` module.

MONAI 1.6 decorates classes with `torch.jit.interface` at import time, which torch 2.16 has removed.
"""

from unittest.mock import patch

import torch

with patch.object(torch.jit, "interface", lambda cls: cls, create=True):
    import monai

__all__ = ["monai"]

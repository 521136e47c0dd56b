"""What the user is told along the way: warnings, once each, and the progress of long builds."""

import sys
import warnings
from typing import Any

from tqdm import tqdm

_warned: set[str] = set()


def warn_once(topic: str, message: str) -> None:
    if topic not in _warned:
        _warned.add(topic)
        warnings.warn(f"torch-npu-backend: {message}", stacklevel=2)


def forget_warnings() -> None:
    _warned.clear()


def progress(description: str, total: int) -> "tqdm[Any]":
    """A bar that appears only on a terminal, and only once the work has taken a second."""
    hidden = not (hasattr(sys.stderr, "isatty") and sys.stderr.isatty())  # it may even be None
    return tqdm(total=total, desc=f"npu: {description}", disable=hidden, delay=1, leave=False)

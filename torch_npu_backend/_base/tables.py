"""Tables that fit a screen."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from tabulate import tabulate

WIDTH = 100


def table(rows: Sequence[Sequence[Any]], headers: Sequence[str], most: int, **style: Any) -> str:
    """The first `most` rows, and the count of the others."""
    texts = [at for at, cell in enumerate(rows[0]) if isinstance(cell, str)]
    # A module may be called "0" or "1.10".
    text = tabulate(rows[:most], headers, disable_numparse=texts, intfmt=",", **style)
    return text + (f"\n... and {len(rows) - most} more" if rows[most:] else "")


def paragraph(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text, WIDTH, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )


def shortened(name: str, width: int = 50) -> str:
    """The end of a dotted name says the most."""
    return name if len(name) <= width else "..." + name[3 - width :]


def short_op(op: str) -> str:
    """aten.add.Tensor is "add"."""
    return op.split(".")[1] if "." in op else op


def module_families(modules: Iterable[str]) -> dict[str, str]:
    """For each name, one that it shares with its like in other layers, such as layers.*.mlp."""
    families: dict[str, list[str]] = {}
    for name in dict.fromkeys(modules):
        families.setdefault(re.sub(r"(?<![^.])\d+(?=\.)", "*", name), []).append(name)
    return {
        name: family if names[1:] else name or "(top level)"
        for family, names in families.items()
        for name in names
    }

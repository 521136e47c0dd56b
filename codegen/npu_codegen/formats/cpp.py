"""Values and tables as C++ source."""

import math
from collections.abc import Iterable


def string_literal(text: str | bytes) -> str:
    """Whatever `text` holds, it stays text: all but letters, digits and a few signs is escaped."""
    data = text.encode(errors="backslashreplace") if isinstance(text, str) else text
    plain = (
        chr(b) if b < 128 and (chr(b).isalnum() or chr(b) in "_:.,' []") else f"\\{b:03o}"
        for b in data
    )
    return '"' + "".join(plain) + '"'


def integer_literal(value: int) -> str:
    """Beyond an int64 it is the nearest end."""
    return "INT64_MIN" if value <= -(2**63) else "INT64_MAX" if value >= 2**63 - 1 else str(+value)


def float_literal(value: float) -> str:
    if math.isfinite(value):
        return repr(float(value))
    return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"


def braces(*fields: object) -> str:
    return "{" + ", ".join(str(f).lower() if isinstance(f, bool) else str(f) for f in fields) + "}"


class Tables:
    """Constant arrays. Equal ones are written once, and each after those that it names."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}

    def add(self, kind: str, rows: Iterable[object]) -> str:
        """The array's name, or `{}` for none: C++ has no empty arrays."""
        texts = list(map(str, rows))
        if not texts:
            return "{}"
        is_long = texts[0].startswith(("{", '"'))
        body = "".join(f"\n    {text}," for text in texts) + "\n" if is_long else ", ".join(texts)
        return self._names.setdefault((kind, body), f"table{len(self._names)}")

    def source(self) -> str:
        arrays = self._names.items()
        return "\n".join(f"{kind} const {name}[] = {{{body}}};" for (kind, body), name in arrays)

"""Which of its lowerings a Graph gets."""

from dataclasses import dataclass

GELU, SOFTMAX = "gelu", "softmax"
SHORTCUTS = (GELU, SOFTMAX)  # see `shortcuts`. They are given up in this order


@dataclass(frozen=True)
class Form:
    watched: bool = True
    headroom: int = 0  # see `rescale`
    shortcuts: tuple[str, ...] = ()  # those that it may take
    tiled: bool = False  # whether it follows `tiles`, `heads` and `layouts`, or the model's shapes
    guarded: bool = False  # slower, and leaves the vendor's compiler less to get wrong


PLAIN = Form()

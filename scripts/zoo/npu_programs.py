"""Seeded random programs for an NPU: layers with frozen weights, among views of every kind.

A step is kept only if float16's rounding hardly moves its result, so a large error is a fault.
"""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn import functional

Shape = tuple[int, ...]

SIZES = (1, 1, 2, 2, 3, 4, 4, 5, 6, 8, 8, 9, 16, 32, 33, 64)
MAX_RANK, MAX_ELEMENTS = 6, 8192
# Rounding is simulated by noise of this size after each step, and may add up to MAX_DRIFT.
NOISE, MAX_DRIFT = 4e-4, 5e-3
MAGNITUDES = (0.05, 100)  # that a value's largest element may have


@dataclass(frozen=True, repr=False)
class Program:
    source: str
    inputs: dict[str, torch.Tensor]
    weights: dict[str, nn.Parameter]

    def __repr__(self) -> str:
        tensors = self.inputs | self.weights
        return self.source + " ".join(f"{name}{list(x.shape)}" for name, x in tensors.items())

    def function(self) -> Callable[..., Any]:
        scope: dict[str, Any] = {"torch": torch, "F": functional, "__name__": __name__}
        scope |= self.weights
        exec(self.source, scope)
        return scope["program"]


@dataclass
class Draft:
    """A program so far. Inputs are named x, weights w, and what is computed v."""

    rng: random.Random
    sizes: Sequence[int]  # a few, so that axes often have equal sizes
    values: dict[str, torch.Tensor] = field(default_factory=dict)
    noisy: dict[str, torch.Tensor] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)

    def size(self) -> int:
        return self.rng.choice(self.sizes)

    def shape(self, rank: int) -> Shape:
        shape = [self.size() for _ in range(rank)]
        while math.prod(shape) > MAX_ELEMENTS // 2:
            shape[self.rng.randrange(rank)] = self.rng.randint(1, 4)
        return tuple(shape)

    def random(self, shape: Sequence[int]) -> torch.Tensor:
        generator = torch.Generator().manual_seed(self.rng.randrange(2**31))
        return torch.randn(tuple(shape), generator=generator)

    def new(self, prefix: str, value: torch.Tensor) -> str:
        name = f"{prefix}{len(self.values)}"
        # Both sides then compare the same numbers with zero.
        exact = value.half().float() if value.is_floating_point() else value
        self.values[name] = self.noisy[name] = exact
        return name

    def input(self, shape: Sequence[int]) -> str:
        return self.new("x", self.random(shape))

    def weight(self, *shape: int) -> str:
        return self.new("w", self.random(shape) / math.sqrt(math.prod(shape[1:])))

    def maybe_weight(self, *shape: int) -> str | None:
        return self.weight(*shape) if self.rng.random() < 0.5 else None

    def operand(self, shape: Sequence[int]) -> str:
        """An earlier value of this size, or else a new input or weight."""
        earlier = [
            name if x.shape == tuple(shape) else f"{name}.reshape({list(shape)})"
            for name, x in self.values.items()
            if name[0] != "w" and x.is_floating_point() and x.numel() == math.prod(shape)
        ]
        if earlier and self.rng.random() < 0.5:
            return self.rng.choice(earlier)
        return self.new(self.rng.choice("xxw"), self.random(shape))

    def narrower(self, shape: Shape) -> Shape:
        """A shape that broadcasts to `shape`."""
        if self.rng.random() < 0.5:
            return shape
        kept = shape[self.rng.choice((0, self.rng.randrange(len(shape)))) :]
        return tuple(size if self.rng.random() < 0.6 else 1 for size in kept)

    def factors(self, number: int, count: int) -> list[int]:
        parts = []
        for _ in range(count - 1):
            parts.append(self.rng.choice([n for n in range(1, 65) if number % n == 0]))
            number //= parts[-1]
        return self.rng.sample([*parts, number], count)

    def attempt(self, step: "Step", operand: str) -> str | None:
        """The name of the step's result, or None if eager refuses it or it is ill-conditioned."""
        known, scope = len(self.values), {"torch": torch, "F": functional}
        try:
            expression = step(self, operand, tuple(self.values[operand].shape))
            value, noisy = (eval(expression, scope | names) for names in (self.values, self.noisy))
        except (RuntimeError, IndexError, ValueError):
            value = None
        if value is None or not _is_well_conditioned(value, noisy):
            for name in list(self.values)[known:]:
                del self.values[name], self.noisy[name]
            return None
        if step not in VIEWS:
            noisy = noisy + NOISE * self.random(value.shape) * (value.abs() + value.abs().mean())
        name = f"v{len(self.values)}"
        self.values[name], self.noisy[name] = value, noisy
        self.lines.append(f"{name} = {expression}")
        return name


def _is_well_conditioned(value: torch.Tensor, noisy: torch.Tensor) -> bool:
    if not (1 <= value.dim() <= MAX_RANK and 1 <= value.numel() <= MAX_ELEMENTS):
        return False
    largest, (low, high) = value.abs().max().item(), MAGNITUDES
    return low <= largest <= high and (value - noisy).abs().max().item() <= MAX_DRIFT * largest


# A step takes a value's name and shape, and gives an expression.
Step = Callable[[Draft, str, Shape], str]


def reshape(draft: Draft, a: str, shape: Shape) -> str:
    rng = draft.rng
    axis = rng.randrange(len(shape))
    return rng.choice(
        [
            f"{a}.reshape({draft.factors(math.prod(shape), rng.randint(1, MAX_RANK))})",
            f"{a}.unflatten({axis}, {draft.factors(shape[axis], 2)})",
            f"{a}.unflatten(-1, {draft.factors(shape[-1], 2)})",
            f"{a}.flatten({axis}, {rng.randrange(axis, len(shape))})",
            f"{a}.flatten(-2)",
            f"{a}.unsqueeze({rng.randint(0, len(shape))})",
            f"{a}.squeeze()",
        ]
    )


def transpose(draft: Draft, a: str, shape: Shape) -> str:
    order = draft.rng.sample(range(len(shape)), len(shape))
    moved = draft.rng.choice([f"{a}.permute({order})", f"{a}.transpose({order[0]}, {order[-1]})"])
    return moved + draft.rng.choice(["", ".contiguous()"])


def select(draft: Draft, a: str, shape: Shape) -> str:
    rng = draft.rng
    axis = rng.randrange(len(shape))
    start, before = rng.randrange(shape[axis]), ":, " * axis
    end = rng.randint(start + 1, shape[axis])
    return rng.choice(
        [
            f"{a}[{before}{start}:{end}]",
            f"{a}[{before}{start % 3}::{rng.randint(2, 3)}]",
            f"{a}.select({axis}, {start})",
            f"{a}.chunk(2, {axis})[{rng.randint(0, 1)}]",
            f"{a}.flip({axis})",
            f"{a}.roll({start}, {axis})",
        ]
    )


def broadcast(draft: Draft, a: str, shape: Shape) -> str:
    axis, count = draft.rng.randrange(len(shape)), draft.rng.randint(2, 4)
    return draft.rng.choice(
        [
            f"{a}.unsqueeze({axis}).expand({[*shape[:axis], count, *shape[axis:]]})",
            f"{a}.expand({[count if size == 1 else size for size in shape]})",
            f"{a}.repeat({[count if at == axis else 1 for at in range(len(shape))]})",
            f"{a}.repeat_interleave({count}, {axis})",
        ]
    )


def join(draft: Draft, a: str, shape: Shape) -> str:
    axis, stack = draft.rng.randrange(len(shape)), draft.rng.random() < 0.3
    size = shape[axis] if stack else draft.rng.choice([shape[axis], draft.size()])
    parts = draft.rng.sample([a, draft.operand((*shape[:axis], size, *shape[axis + 1 :]))], 2)
    return f"torch.{'stack' if stack else 'cat'}([{', '.join(parts)}], {axis})"


def pad(draft: Draft, a: str, shape: Shape) -> str:
    mode = draft.rng.choice(["constant", "constant", "reflect", "replicate", "circular"])
    axes = draft.rng.randint(1, len(shape)) if mode == "constant" else max(len(shape) - 2, 1)
    return f"F.pad({a}, {[draft.rng.randint(0, 2) for _ in range(2 * axes)]}, {mode!r})"


def gather(draft: Draft, a: str, shape: Shape) -> str:
    axis, each = draft.rng.randrange(len(shape)), draft.rng.random() < 0.3
    places = draft.random(shape if each else draft.shape(draft.rng.randint(1, 2))).abs() * 1000
    index = draft.new(draft.rng.choice("xw"), places.long() % shape[axis])
    return f"{a}.gather({axis}, {index})" if each else f"{a}[{':, ' * axis}{index}]"


def resize(draft: Draft, a: str, shape: Shape) -> str:
    mode = draft.rng.choice(["nearest", "linear" if len(shape) == 3 else "bilinear"])
    return draft.rng.choice(
        [
            f"F.interpolate({a}, scale_factor=2.0, mode={mode!r})",
            f"F.pixel_shuffle({a}, 2)",
            f"F.pixel_unshuffle({a}, 2)",
        ]
    )


def combine(draft: Draft, a: str, shape: Shape) -> str:
    wider = [draft.size() if size == 1 else size for size in shape]
    b = draft.operand(wider if draft.rng.random() < 0.15 else draft.narrower(shape))
    forms = ["{} + {}"] * 4 + ["{} * {}", "{} * {}", "{} - {}", "{} / ({}.abs() + 1)"]
    forms += ["torch.maximum({}, {})", "torch.minimum({}, {})"]
    return draft.rng.choice(forms).format(*draft.rng.sample([a, b], 2))


def mask(draft: Draft, a: str, shape: Shape) -> str:
    chosen = f"{draft.input(draft.narrower(shape))} > 0"
    if draft.rng.random() < 0.5:
        return f"{a}.masked_fill({chosen}, 0.5)"
    return f"torch.where({chosen}, {a}, {draft.operand(draft.narrower(shape))})"


def activate(draft: Draft, a: str, shape: Shape) -> str:
    forms = ["{}.relu()", "{}.relu()", "F.gelu({})", "F.silu({})", "{}.tanh()", "{}.sigmoid()"]
    forms += ["F.leaky_relu({}, 0.1)", "F.hardswish({})", "{}.clamp(-1, 1)", "F.elu({})"]
    forms += ["{} * 0.5", "{} + 1", "-{}", "{}.abs()", "{}.square()", "({}.abs() + 1).rsqrt()"]
    return draft.rng.choice(forms).format(a)


def reduce(draft: Draft, a: str, shape: Shape) -> str:
    axes = draft.rng.sample(range(len(shape)), draft.rng.choice((1, 1, 2, 3)))
    kind = draft.rng.choice(["sum", "mean", "mean", "amax", "amin"])
    return f"{a}.{kind}({axes}, keepdim={draft.rng.random() < 0.5})"


def softmax(draft: Draft, a: str, shape: Shape) -> str:
    axis = draft.rng.choice((-1, draft.rng.randrange(len(shape))))
    return f"{a}.{draft.rng.choice(['softmax', 'softmax', 'log_softmax'])}({axis})"


def normalize(draft: Draft, a: str, shape: Shape) -> str:
    last, maybe = list(shape[-draft.rng.choice((1, 1, 1, 2)) :]), draft.maybe_weight
    match draft.rng.randrange(8):
        case 0 | 1:
            return f"F.layer_norm({a}, {last}, {maybe(*last)}, {maybe(*last)})"
        case 2 | 3:
            return f"F.rms_norm({a}, {last}, {maybe(*last)}, 1e-5)"
        case 4:
            scale = draft.weight(*last)
            return f"{scale} * ({a} * ({a}.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt())"
        case 5:
            groups = draft.factors(shape[1], 2)[0]
            return f"F.group_norm({a}, {groups}, {draft.weight(shape[1])}, {maybe(shape[1])})"
        case 6:
            mean, spread = draft.weight(shape[1]), draft.new("w", draft.random(shape[1:2]).exp())
            return f"F.batch_norm({a}, {mean}, {spread}, {maybe(shape[1])}, {maybe(shape[1])})"
    return f"F.normalize({a}, dim={draft.rng.randrange(len(shape))})"


def pool(draft: Draft, a: str, shape: Shape) -> str:
    rng, axes = draft.rng, len(shape) - 2
    if not 1 <= axes <= 3:
        raise ValueError("not an image")
    if rng.random() < 0.2:
        return f"F.adaptive_avg_pool{axes}d({a}, {[rng.randint(1, 3) for _ in range(axes)]})"
    kernel, stride = ([rng.randint(1, most) for _ in range(axes)] for most in (4, 3))
    window = f"{a}, {kernel}, {stride}, {[rng.randint(0, size // 2) for size in kernel]}"
    window += f", ceil_mode={rng.random() < 0.3}"
    if rng.random() < 0.5:
        return f"F.max_pool{axes}d({window})"
    return f"F.avg_pool{axes}d({window}, count_include_pad={rng.random() < 0.5})"


def linear(draft: Draft, a: str, shape: Shape) -> str:
    outputs = draft.rng.choice([shape[-1], draft.size(), draft.rng.choice(SIZES)])
    if outputs * shape[-1] > 8 * MAX_ELEMENTS:
        raise ValueError("too large")
    return f"F.linear({a}, {draft.weight(outputs, shape[-1])}, {draft.maybe_weight(outputs)})"


def matmul(draft: Draft, a: str, shape: Shape) -> str:
    batch, size = draft.narrower(shape)[:-2], draft.size()
    if draft.rng.random() < 0.3:
        return f"{draft.operand((*batch, size, shape[-2]))} @ {a} * {shape[-2] ** -0.5:.2}"
    transposed = draft.rng.random() < 0.5
    b = draft.operand((*batch, size, shape[-1]) if transposed else (*batch, shape[-1], size))
    return f"{a} @ {b}{'.mT' if transposed else ''} * {shape[-1] ** -0.5:.2}"


def convolution(draft: Draft, a: str, shape: Shape) -> str:
    rng, axes = draft.rng, len(shape) - 2
    if not 1 <= axes <= 3 or shape[1] > 128:
        raise ValueError("not an image")
    groups = rng.choice([1, 1, 1, shape[1], draft.factors(shape[1], 2)[0]])
    filters = draft.size() if groups == 1 else groups * rng.choice((1, 1, 2, 3))

    def each(*choices: int) -> list[int]:
        square = rng.random() < 0.6
        return [rng.choice(choices)] * axes if square else rng.choices(choices, k=axes)

    kernel = each(1, 2, 3) if axes == 3 else each(1, 1, 2, 3, 3, 3, 4, 5, 7)
    padding = None if rng.random() < 0.4 else each(0, 0, 0, 1, 1, 2, 3, 4)
    weights = f"{draft.weight(filters, shape[1] // groups, *kernel)}, {draft.maybe_weight(filters)}"
    stride, dilation = each(1, 1, 1, 2, 2, 3, 4), each(1, 1, 1, 1, 2, 3)
    same = [size // 2 * gap for size, gap in zip(kernel, dilation, strict=True)]
    return f"F.conv{axes}d({a}, {weights}, {stride}, {padding or same}, {dilation}, {groups})"


def attention(draft: Draft, a: str, shape: Shape) -> str:
    *batch, length, depth = shape
    keys, settings = draft.rng.choice([length, draft.size()]), ""
    match draft.rng.randrange(5):
        case 0:
            settings = ", is_causal=True"
        case 1:
            settings = f", {draft.input((length, keys))}"
        case 2 if len(shape) == 4:
            batch[1], settings = draft.factors(batch[1], 2)[0], ", enable_gqa=True"
    key, value = (draft.operand((*batch, keys, depth)) for _ in "kv")
    return f"F.scaled_dot_product_attention({a}, {key}, {value}{settings})"


# A step that is named more often is drawn more often.
VIEWS: list[Step] = [*[reshape] * 6, *[transpose] * 5, select, select, broadcast, join, pad, gather]
LIGHT: list[Step] = [
    *[combine] * 4,
    *[activate, normalize, reduce, pool] * 2,
    softmax,
    mask,
    resize,
]
HEAVY: list[Step] = [*[linear] * 4, *[convolution] * 4, matmul, matmul, attention]


def random_program(seed: int) -> Program:
    """A chain of steps, of which at least one is heavy. Each may also read earlier values."""
    rng = random.Random(seed)
    draft = Draft(rng, rng.choices(SIZES, k=rng.randint(2, 5)))
    chain = [draft.input(draft.shape(rng.choice((1, 2, 3, 3, 3, 4, 4, 4, 4, 5, 5, 6))))]
    kinds = [HEAVY, *rng.choices([VIEWS, LIGHT, HEAVY], (5, 3, 2), k=rng.randint(2, 11))]
    has_heavy = False
    for kind in rng.sample(kinds, len(kinds)):
        attempts = (draft.attempt(rng.choice(kind), chain[-1]) for _ in range(10))
        if name := next(filter(None, attempts), None):
            chain.append(name)
            has_heavy |= kind is HEAVY
    if not has_heavy:
        return random_program(rng.randrange(2**31))
    results = [name for name in chain[1:-1] if rng.random() < 0.07] + chain[-1:]
    inputs = {name: x for name, x in draft.values.items() if name[0] == "x"}
    weights = {
        name: nn.Parameter(x, requires_grad=False)
        for name, x in draft.values.items()
        if name[0] == "w"
    }
    body = "".join(f"    {line}\n" for line in [*draft.lines, f"return {', '.join(results)},"])
    return Program(f"def program({', '.join(inputs)}):\n{body}", inputs, weights)

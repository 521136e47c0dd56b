"""Runs a plan, as a generated Python function with a line for each step.

The source holds only names that are made up here. All that comes from the plan, even a number or
the name of a keyword, reaches the function as one of its globals.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch

from npu_codegen.ir.graph import Origin
from torch_npu_backend._base import tracing
from torch_npu_backend._base.errors import PackageError
from torch_npu_backend._run.expressions import Call, Expr, Ref, Values
from torch_npu_backend._run.plan import Aten, Compute, Launch, Plan

Compiled = Callable[[list[Any]], Any]  # takes the plan's inputs in a list, which it may empty
# Takes the values of a launch's symbols and its inputs, and returns its outputs.
Launcher = Callable[[tuple[int, ...], Sequence[torch.Tensor]], Sequence[torch.Tensor]]
Runnable = Compute | tuple[Launch, Launcher]


def plan_function(
    plan: Plan, weights: Values, launcher_of: Callable[[Launch], Launcher | None]
) -> Compiled:
    """A launch that has no launcher is replaced by its steps `in_pytorch`."""
    steps = list(_runnable(plan, launcher_of))
    plain = _generate(plan, weights, steps)
    timed = functools.cache(lambda: _generate(plan, weights, list(map(_timed, steps))))

    def run(arguments: list[Any]) -> Any:
        if not tracing.recordings:
            return plain(arguments)
        function = timed()
        with tracing.span("call", "graph"):
            return function(arguments)

    return run


def _runnable(plan: Plan, launcher_of: Callable[[Launch], Launcher | None]) -> Iterator[Runnable]:
    for step in plan.steps:
        if isinstance(step, Compute):
            yield step
        elif launcher := launcher_of(step):
            yield step, launcher
        else:
            assert step.in_pytorch is not None
            yield from step.in_pytorch


def _timed(step: Runnable) -> Runnable:
    if not (isinstance(step, Compute) and step.fallback):
        return step
    function = functools.partial(_in_span, step.fallback, step.value.function)
    return replace(step, value=replace(step.value, function=function))


def _in_span(origin: Origin, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with tracing.span("cpu", origin.op, [asdict(origin)]):
        return function(*args, **kwargs)


def _generate(plan: Plan, weights: Values, steps: Sequence[Runnable]) -> Compiled:
    source = _Source()
    source.names = {name: source.constant(weight) for name, weight in weights.items()}
    positions: dict[str, int] = {}
    if sum(isinstance(step, tuple | Aten) for step in steps) > 1:
        source.assign(plan.inputs, "arguments; arguments.clear()")
    else:  # there is nothing to free early, and naming each argument would only take time
        positions = {name: position for position, name in enumerate(plan.inputs)}
        source.names |= {name: f"arguments[{at}]" for name, at in positions.items()}
    for step in steps:
        if isinstance(step, Compute):
            source.assign(step.name, source.text(step.value))
            continue
        launch, launcher = step
        picked = [positions.get(x.name) if isinstance(x, Ref) else None for x in launch.inputs]
        if len(picked) > 1 and None not in picked:
            inputs = f"{source.constant(operator.itemgetter(*picked))}(arguments)"
        else:
            inputs = source.text(tuple(launch.inputs))
        symbols = source.text(tuple(map(Ref, launch.symbols)))
        source.assign(list(launch.outputs), f"{source.constant(launcher)}({symbols}, {inputs})")
    return source.function(source.text(plan.results))


class _Source:
    def __init__(self) -> None:
        self.names: dict[str, str] = {}  # the text for each of the plan's names
        self._globals: dict[str, Any] = {}
        self._lines: list[str] = []
        self._last_lines: dict[str, int] = {}  # the last line that needs each variable

    def constant(self, value: Any) -> str:
        self._globals[name := f"c{len(self._globals)}"] = value
        return name

    def text(self, expr: Expr) -> str:
        if isinstance(expr, Ref):
            if expr.name not in self.names:
                raise PackageError(f"it reads the value {expr.name!r}, which nothing defines")
            if (name := self.names[expr.name]) in self._last_lines:
                self._last_lines[name] = len(self._lines)
            return name
        if isinstance(expr, Call):
            kwargs = f"**{self.text(dict(expr.kwargs))}" if expr.kwargs else ""
            return f"{self.constant(expr.function)}({self._items(expr.args)}{kwargs})"
        if isinstance(expr, list | tuple):
            return f"[{self._items(expr)}]" if isinstance(expr, list) else f"({self._items(expr)})"
        if isinstance(expr, dict):
            pairs = (f"{self.constant(key)}: {self.text(item)}" for key, item in expr.items())
            return f"{{{', '.join(pairs)}}}"
        if isinstance(expr, slice):
            return self.text(Call(slice, [expr.start, expr.stop, expr.step]))
        return self.constant(expr)

    def _items(self, items: Sequence[Expr]) -> str:
        return "".join(f"{self.text(item)}, " for item in items)

    def assign(self, target: str | list[str], value: str) -> None:
        """A list of names takes the items of `value`."""
        names = [target] if isinstance(target, str) else target
        for name in names:
            self.names[name] = f"v{len(self._last_lines)}"
            self._last_lines[self.names[name]] = len(self._lines)
        variables = ", ".join(map(self.names.__getitem__, names))
        self._lines.append(
            f"{variables if isinstance(target, str) else f'[{variables}]'} = {value}"
        )

    def function(self, result: str) -> Compiled:
        lines = [*self._lines, f"return {result}"]
        for variable, last in self._last_lines.items():  # so that its memory is freed early
            lines[last] += f"; del {variable}" if last < len(self._lines) else ""
        code = compile("\n    ".join(["def run(arguments):", *lines]), "<plan>", "exec")
        exec(code, self._globals)
        return self._globals.pop("run")

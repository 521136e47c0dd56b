"""Gives each op the name that its module has in `named_modules()`, and applies `cpu_modules`.

Dynamo names a module by the way to it from a local variable, and after a graph break that variable
is some layer, not the model. The stack of the running call tells which.
"""

import contextlib
import re
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import torch
from torch import fx, nn

from torch_npu_backend._base import torch_private
from torch_npu_backend._base.errors import UnsupportedError
from torch_npu_backend._base.notices import warn_once
from torch_npu_backend._base.patterns import matching, modules_matching
from torch_npu_backend._frontend.modules import unwrapped
from torch_npu_backend._frontend.nodes import IS_LISTED, MODULE, Stack, module_stack, plain_path

PURPOSE = "for cpu_modules"
BY_NAME = "="  # starts a key that is a module's name, and not its id
_START = re.compile(r"[LG]\['(\w+)'\]")
_names: "weakref.WeakKeyDictionary[nn.Module, weakref.WeakKeyDictionary[nn.Module, str]]" = (
    weakref.WeakKeyDictionary()
)


@dataclass(frozen=True)
class Site:
    """Where in a model a graph is called. Layers of one class share their graphs."""

    model: nn.Module | None = None  # the outermost that the compiled call has entered
    is_whole: bool = False  # whether that is what was compiled, and not part of a plain function
    owner: str = ""  # the module whose call is running
    variables: dict[str, nn.Module] = field(default_factory=dict)  # the local ones that are modules

    @property
    def key(self) -> tuple[str | None, ...]:
        return self.owner, *(_name_in(self.model, module) for module in self.variables.values())


def call_site() -> Site:
    """Of the graph that Dynamo's code is calling on this thread."""
    callers: list[nn.Module] = []  # the innermost first
    compiled: list[nn.Module] = []
    variables: dict[str, nn.Module] | None = None
    for frame in frames():
        code = frame.f_code
        if code is nn.Module._call_impl.__code__:
            callers.append(frame.f_locals["self"])
        elif variables is None and _is_from_dynamo(code):
            variables = {k: v for k, v in frame.f_locals.items() if isinstance(v, nn.Module)}
        elif code.co_name == "compile_wrapper" and frame.f_globals is vars(
            torch_private.eval_frame
        ):
            compiled = _compiled_module(frame.f_locals)
            break
    model = next(reversed(callers + compiled), None)
    owners = (_name_in(model, caller) for caller in callers)
    owner = next((name for name in owners if name is not None), "")
    return Site(model, bool(compiled), owner, variables or {})


def _is_from_dynamo(code: CodeType) -> bool:
    """Dynamo has no record of code that was precompiled."""
    calls_graph = (name.startswith("__compiled_fn") for name in code.co_names)
    return code in torch_private.original_codes or any(calls_graph)


def frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back


def _compiled_module(wrapper: dict[str, Any]) -> list[nn.Module]:
    """The module that was given to `torch.compile`, or whose method was."""
    functions: list[Any] = [wrapper.get("fn")]
    args = wrapper.get("args", ())
    while not isinstance(functions[-1], nn.Module) and hasattr(functions[-1], "__wrapped__"):
        functions.append(functions[-1].__wrapped__)
    found = [x for function in functions for x in (function, getattr(function, "__self__", None))]
    if args and hasattr(type(args[0]), getattr(functions[-1], "__name__", "")):
        found.append(args[0])  # the method was decorated
    modules: list[Any] = [unwrapped(x) for x in found if isinstance(x, nn.Module)]
    return modules[:1]


def _name_in(model: nn.Module | None, module: nn.Module | None) -> str | None:
    if model is None or module is None:
        return None
    if module not in _names.get(model, ()):
        _names[model] = weakref.WeakKeyDictionary({m: name for name, m in model.named_modules()})
    return _names[model].get(module)


def name_modules(graph: fx.GraphModule, site: Site, cpu_modules: Sequence[str]) -> None:
    """Notes each op's module, and whether `cpu_modules` lists it."""
    apply_names(graph, names_of(set(map(module_stack, _all_nodes(graph))), site, cpu_modules))


def apply_names(graph: fx.GraphModule, names: Mapping[Stack, tuple[str, bool]]) -> None:
    for node in _all_nodes(graph):
        node.meta[MODULE], node.meta[IS_LISTED] = names[module_stack(node)]


def lasting_keys(keys: Sequence[str], site: Site) -> list[str]:
    """Dynamo's keys, for a process in which it doesn't run."""
    by_id = _modules_at(site)[1]
    names = (by_id.get(key.partition("@")[0]) for key in keys)
    return ["" if name is None else BY_NAME + name for name in names]


def _modules_at(site: Site) -> tuple[dict[str, nn.Module], dict[str, str]]:
    """The modules by their names, and their names by their ids."""
    named = () if site.model is None else site.model.named_modules(remove_duplicate=False)
    modules = dict(named)
    return modules, {str(id(module)): name for name, module in reversed(modules.items())}


def names_of(
    stacks: Collection[Stack], site: Site, cpu_modules: Sequence[str]
) -> dict[Stack, tuple[str, bool]]:
    """For the ops that have each stack: their module, and whether `cpu_modules` lists it."""
    modules, by_id = _modules_at(site)

    def name_of(key: str, path: str) -> str | None:
        """None for a module that is no part of the model, whose ops count as its caller's."""
        start = _START.match(path)
        prefix = _name_in(site.model, site.variables.get(start[1])) if start else None
        if start and prefix is not None:
            name = f"{prefix}.{plain_path(path[start.end() :]).lstrip('.')}".strip(".")
            if name in modules:
                return name
        if key.startswith(BY_NAME):
            return key.removeprefix(BY_NAME)
        is_foreign = _START.search(path) and (site.is_whole or "__" in path)  # as in __closure__
        # A path through a list or a slice is no name. Dynamo's key is then the module's id.
        return by_id.get(key.partition("@")[0], None if is_foreign else plain_path(path))

    entries = {entry for stack in stacks for entry in stack}
    names = {entry: name for entry in entries if (name := name_of(*entry)) is not None}
    listed = _listed(site, modules, {site.owner, *names.values()}, cpu_modules)
    found = {}
    for stack in stacks:
        named = [site.owner, *(names[entry] for entry in stack if entry in names)]
        found[stack] = named[-1], not listed.isdisjoint(named)
    return found


@contextlib.contextmanager
def refusing_listed_in_control_flow(model: nn.Module, patterns: Sequence[str]) -> Iterator[None]:
    """An export's graph names no module inside control flow. But control flow is all that Dynamo
    traces there, so a hook can tell."""
    listed = set().union(*(modules_matching(model, pattern, PURPOSE) for pattern in patterns))
    found: list[str] = []

    @torch.compiler.assume_constant_result  # so Dynamo calls it, and doesn't trace it
    def note(name: str) -> None:
        found.append(name)

    def hook_for(name: str) -> Callable[..., None]:
        return lambda *_: note(name) if torch.compiler.is_dynamo_compiling() else None

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if module in listed:
                hooks.enter_context(module.register_forward_pre_hook(hook_for(name)))
        yield
    if found:
        raise UnsupportedError(
            f"cpu_modules lists {found[0]!r}, which is called inside torch.cond or while_loop. "
            "A package can't leave control flow to PyTorch"
        )


def name_as_in(backward: fx.GraphModule, forward: fx.GraphModule) -> None:
    named = {module_stack(node): node.meta for node in _all_nodes(forward)}
    for node in _all_nodes(backward):
        meta = named.get(module_stack(node), {})
        node.meta.update({key: meta[key] for key in (MODULE, IS_LISTED) if key in meta})


def _all_nodes(graph: fx.GraphModule) -> list[fx.Node]:
    inner = (module for module in graph.modules() if isinstance(module, fx.GraphModule))
    return [node for module in inner for node in module.graph.nodes]


def _listed(
    site: Site, modules: dict[str, nn.Module], used: set[str], patterns: Sequence[str]
) -> set[str]:
    listed: set[str] = set()
    for pattern in patterns:
        if site.is_whole:
            assert site.model is not None
            found = modules_matching(site.model, pattern, PURPOSE)
            listed |= {name for name, module in modules.items() if module in found}
        elif hits := {name for name in used if matching(_spellings(name), pattern)}:
            listed |= hits
        elif not matching(modules, pattern):
            warn_once(
                f"cpu_modules {pattern}",
                f"cpu_modules has {pattern!r}, which matches no module in one of the compiled "
                "function's graphs. Compile the module itself to have its names checked",
            )
    return listed


def _spellings(name: str) -> list[str]:
    """The names of a module and of those around it. In a plain function they start with that of a
    variable, which a pattern may leave out."""
    parts = name.split(".")
    return [".".join(parts[at:end]) for at in (0, 1) for end in range(at + 1, len(parts) + 1)]


def copy_of(module: fx.GraphModule) -> fx.GraphModule:
    """With nodes of its own, in its subgraphs too, and the same tensors."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    copy = fx.GraphModule(module, graph)
    for name, child in copy.named_children():
        if isinstance(child, fx.GraphModule):
            setattr(copy, name, copy_of(child))
    return copy

"""`torch.export` traces only a module's `forward`. This gives a function or a method that form."""

import functools
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Model = TypeVar("Model", bound=Callable[..., Any])


def unwrapped(model: Model) -> Model:
    """The module under torch.compile's wrapper."""
    return getattr(model, "_orig_mod", model)


def as_module(model: Callable[..., Any]) -> torch.nn.Module:
    model = unwrapped(model)
    if isinstance(model, torch.nn.Module):
        return model
    if isinstance(model, types.MethodType) and isinstance(model.__self__, torch.nn.Module):
        return method_as_module(model.__self__, model)
    module = torch.nn.Module()
    if isinstance(model, types.BuiltinFunctionType):  # such as torch.tanh, which has no signature
        module.forward = lambda *args, **kwargs: model(*args, **kwargs)
    else:
        module.forward = _named_forward(model) if isinstance(model, types.FunctionType) else model
    return module


def method_as_module(owner: Any, method: Callable[..., Any]) -> torch.nn.Module:
    """A module that has the very attributes of `owner`, so that tracing finds its buffers and
    notices assignments to them. Like a call of the method, it runs none of the owner's hooks."""
    if not isinstance(owner, torch.nn.Module) or isinstance(method, torch.nn.Module):
        return as_module(method)
    if isinstance(method, types.MethodType) and isinstance(method.__func__, types.FunctionType):
        method = types.MethodType(_named_forward(method.__func__), method.__self__)
    # A property wins over an attribute of the same name.
    own = {"forward": method, "_forward_hooks": OrderedDict(), "_forward_pre_hooks": OrderedDict()}
    members = {name: property(functools.partial(lambda n, _: own[n], name)) for name in own}
    module: Any = object.__new__(type(type(owner).__name__, (torch.nn.Module,), members))
    object.__setattr__(module, "__dict__", vars(owner))
    return module


def _named_forward(function: types.FunctionType) -> Callable[..., Any]:
    """torch.export records source lines only in functions of that name."""
    code, defaults = function.__code__.replace(co_name="forward"), function.__defaults__
    copy = types.FunctionType(code, function.__globals__, None, defaults, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)

"""The options: their defaults, and how they are read from `options=` and the environment."""

import difflib
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import platformdirs

from torch_npu_backend._base import torch_private
from torch_npu_backend._base.cache import Cache
from torch_npu_backend._base.errors import OptionError
from torch_npu_backend._base.notices import warn_once
from torch_npu_backend._base.registry import device_names

ENVIRONMENT_PREFIX = "TORCH_NPU_BACKEND_"
MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
MAX_STREAMS = 16  # as in native/runtime.h
FLAGS = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}
BYTE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
# Words for which the nearest spelling would be bad advice, such as "fp16" for "fp32".
MEANINGS = {
    **dict.fromkeys(("none", "default"), "auto"),
    **dict.fromkeys(("qnn", "htp", "qualcomm", "snapdragon"), "hexagon"),
    **dict.fromkeys(("fp32", "float32", "torch.float32"), "exact"),
    **{"cpu": "host", "huawei": "ascend", "dynamic": "full", "w4a16": "w4"},
}


def nearest(word: str, valid: Iterable[str]) -> str:
    choices = list(valid)
    if MEANINGS.get(word) in choices:
        return MEANINGS[word]
    return difflib.get_close_matches(word, choices, n=1, cutoff=0)[0]


def one_of(value: Any, valid: Iterable[str]) -> str:
    word, choices = str(value).strip().lower(), list(valid)
    if word not in choices:
        raise ValueError(
            f"did you mean {nearest(word, choices)!r}? Choose from {', '.join(choices)}"
        )
    return word


def _flag(value: Any) -> bool:
    return FLAGS[one_of(value, FLAGS)]


def _count(value: Any) -> int:
    if not re.fullmatch(r"[0-9]+", str(value).strip()):
        raise ValueError("it must be a whole number, 0 or more")
    return int(value)


def _positive(value: Any) -> int:
    if _count(value) == 0:
        raise ValueError("it must be 1 or more")
    return int(value)


def _streams(value: Any) -> int:
    if _positive(value) > MAX_STREAMS:
        raise ValueError(f"it must be at most {MAX_STREAMS}")
    return int(value)


def _buckets(value: Any) -> tuple[int, ...]:
    items = re.findall(r"[^\s,()\[\]]+", value) if isinstance(value, str) else value
    if not isinstance(items, Iterable | None):
        raise ValueError("it must be a list of sizes, such as [32, 128]")
    return tuple(sorted(set(map(_positive, () if items is None else items))))


def _bytes(value: Any) -> int:
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)\s*([a-z]*)", str(value).strip().lower())
    if not match or match[2] not in BYTE_UNITS:
        raise ValueError("it must be a number of bytes, such as 1000000, '500 MB' or '2 GiB'")
    return int(float(match[1]) * BYTE_UNITS[match[2]])


def _folder(value: Any) -> Path | None:
    value = value.strip() if isinstance(value, str) else value
    word = str(value).lower() if isinstance(value, str | int) else None
    if value is None or word in ("", "none") or FLAGS.get(word or "") is False:
        return None
    if word in FLAGS:
        raise ValueError(f"it must be a path, or None; for a folder of that name, write ./{value}")
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise ValueError("it must be a path, or None")
    return Path(os.path.expanduser(value)).absolute()


def _device(value: Any) -> str:
    name, colon, index = str(value).partition(":")
    name = one_of(name, ["auto", *device_names()])
    return f"{name}:{_count(index)}" if colon else name


def _ops(value: Any) -> tuple[str, ...]:
    items = value.replace(",", " ").split() if isinstance(value, str) else value or ()
    # An op such as torch.ops.aten.add can be iterated too: it gives the names of its overloads.
    one = isinstance(items, torch_private.OpOverloadPacket) or not isinstance(items, Iterable)
    return tuple(sorted({_op(item) for item in ([items] if one else items)}))


def _op(given: Any) -> str:
    """An op's name as graphs spell it: "aten.add" for every overload, "aten.add.Tensor" for one."""
    text = str(given)
    word = text.strip().lower().replace("::", ".").removeprefix("torch.ops.")
    known = {}
    for registered in torch_private.all_op_names():
        name, _, overload = registered.replace("::", "/").partition(".")
        for spelling in (name, f"{name}.{overload or 'default'}"):
            known[spelling.replace("/", ".").lower()] = spelling.replace("/", ".")
    for candidate in (word, f"aten.{word}"):
        if candidate in known:
            return known[candidate]
    # PyTorch's functions and modules, such as torch.tanh and nn.GELU, mostly have their op's name.
    namesake = f"aten.{getattr(given, '__name__', word).rpartition('.')[2].lower()}"
    hint = namesake if namesake in known else nearest(word, known)
    raise ValueError(f"there is no op {text!r}; did you mean {hint!r}?")


def _modules(value: Any) -> tuple[str, ...]:
    items = value.replace(",", " ").split() if isinstance(value, str) else value
    items = () if items is None else items
    if not isinstance(items, Collection) or not all(isinstance(item, str) for item in items):
        raise ValueError("it must be a list of names from named_modules(), such as ['layers.0']")
    return tuple(sorted({item.strip() for item in items} - {""}))


def _name(value: Any) -> str | None:
    return None if value is None else str(value).strip() or None


def _level(value: Any) -> str:
    return one_of(value, ("default", "low", "normal", "high"))


def _packages(value: Any) -> tuple[str, ...]:
    items = value.split(",") if isinstance(value, str) else value or ()
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        raise ValueError("it must be a string, or a list of them")
    return tuple(item.strip() for item in items if item.strip())


def _option(
    default: Any, parse: Callable[[Any], Any], in_key: bool = True, by_device: bool = False
) -> Any:
    """An option is part of the cache key unless it says here that it can't change a program.
    One that is `by_device` is ignored by each device whose Target doesn't list it."""
    metadata = {"parse": parse, "in_key": in_key, "by_device": by_device}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Options:
    # The device's own identity is in the key, and so is the graph that placement leaves it.
    device: str = _option("auto", _device, in_key=False)
    soc: str | None = _option(None, _name, in_key=False, by_device=True)
    fallback: bool = _option(True, _flag, in_key=False)
    cpu_ops: tuple[str, ...] = _option((), _ops, in_key=False)
    cpu_modules: tuple[str, ...] = _option((), _modules, in_key=False)
    min_region_size: int | None = _option(None, lambda v: v and _count(v), in_key=False)
    freeze: bool | None = _option(None, lambda v: v if v is None else _flag(v))
    precision: str = _option("auto", lambda v: one_of(v, ("auto", "exact", "fp16")))
    shapes: str = _option("adaptive", lambda v: one_of(v, ("strict", "adaptive", "full")), False)
    buckets: tuple[int, ...] = _option((), _buckets, in_key=False)
    max_programs: int = _option(32, _positive, in_key=False)
    streams: int = _option(1, _streams, by_device=True)
    # This changes the Graph or the device's identity, which are both in the key.
    check_overflow: bool = _option(False, _flag, in_key=False, by_device=True)
    power: str = _option("default", _level, in_key=False, by_device=True)  # used when loading
    priority: str = _option("default", _level, by_device=True)
    bandwidth: str = _option("default", _level, in_key=False, by_device=True)
    op_packages: tuple[str, ...] = _option((), _packages, by_device=True)
    tune: bool = _option(False, _flag, by_device=True)
    cache_dir: Path | None = _option(None, _folder, in_key=False)
    cache_version: str = _option("", str)
    cache_max_bytes: int = _option(10 * 2**30, _bytes, in_key=False)
    dump_dir: Path | None = _option(None, _folder, in_key=False)

    @property
    def cache(self) -> Cache:
        return Cache(self.cache_dir, self.cache_max_bytes)

    def keeps_on_cpu(self, overload: str) -> bool:
        return overload in self.cpu_ops or overload.rpartition(".")[0] in self.cpu_ops

    def changed(self, *names: str) -> list[str]:
        """Those of `names` that don't have their default."""
        return [name for name in names if getattr(self, name) != getattr(Options, name)]

    def changed_for_devices(self) -> list[str]:
        """Those that are set, and that only some devices heed."""
        return self.changed(*(f.name for f in fields(self) if f.metadata["by_device"]))

    def key(self) -> str:
        return repr([(f.name, getattr(self, f.name)) for f in fields(self) if f.metadata["in_key"]])


def read_options(
    given: Mapping[str, Any] | None = None,
    mode: str | None = None,
    environment: Mapping[str, str] = os.environ,
) -> Options:
    parsers = {option.name: option.metadata["parse"] for option in fields(Options)}
    if not isinstance(given or {}, Mapping):
        raise OptionError(f"options must be a dict, not {type(given).__name__}")
    settings = [
        (variable.removeprefix(ENVIRONMENT_PREFIX), variable, value)
        for variable, value in environment.items()
        if variable.startswith(ENVIRONMENT_PREFIX) and value.strip()
    ]
    settings += [(str(name), f"option {name!r}", value) for name, value in (given or {}).items()]
    # Later settings win, so `options=` overrides even a bad value in the environment.
    chosen = {name.strip().lower().replace("-", "_"): rest for name, *rest in settings}
    values: dict[str, Any] = {"cache_dir": platformdirs.user_cache_path("torch-npu-backend")}
    for name, (label, value) in chosen.items():
        if name not in parsers:
            raise OptionError(f"unknown {label}; did you mean {nearest(name, parsers)!r}?")
        values[name] = _parsed(parsers[name], label, value)
    chosen_mode = _parsed(lambda v: one_of(v, MODES), "mode", mode or "default")
    if chosen_mode.startswith("max-autotune"):
        values.setdefault("tune", True)
    elif chosen_mode != "default":
        warn_once("mode", f"mode={mode!r} has no effect")
    return Options(**values)


def _parsed(parse: Callable[[Any], Any], label: str, value: Any) -> Any:
    try:
        return parse(value)
    except ValueError as error:
        raise OptionError(f"bad value {value!r} for {label}: {error}") from None

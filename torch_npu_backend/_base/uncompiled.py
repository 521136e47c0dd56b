"""The code that Dynamo never gave to a backend. Only its own records tell of that."""

import contextlib
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from types import CodeType
from typing import Any

import torch

from torch_npu_backend._base import tables, torch_private

BREAK, EAGER = "graph break", "eager"
SETTINGS = torch_private.PLACES["dynamo_config"]
OVER_LIMIT = (
    "Calls that match no earlier one run in eager. Make what changes a tensor or a dynamic size, "
    f"or raise {SETTINGS}.recompile_limit."
)
# A reason and advice, by the start of Dynamo's message. Others have their own, or say little.
BRANCH = "It branches on a tensor's value.", "Use torch.where or torch.cond in place of the branch."
KNOWN = {
    "generic_jump": BRANCH,
    "Data-dependent branching": BRANCH,
    "Attempted to wrap RNN": (
        "By default it traces no RNN, GRU or LSTM, nor the function that calls one.",
        f"Set {SETTINGS}.allow_rnn = True before the first call.",
    ),
    "Failed to trace builtin": ("", "Move the call out of the compiled code."),
}
GENERAL_ADVICE = "TORCH_LOGS=graph_breaks tells more."
_CAUSE = re.compile(r"^ *Explanation: (.*)", re.MULTILINE)
_HINT = re.compile(r"^ *Hint: (.*)", re.MULTILINE)


@dataclass(frozen=True)
class Uncompiled:
    kind: str  # a BREAK between two graphs, or a whole function that runs in EAGER
    function: str
    source: str
    reason: str
    advice: str


_lock = threading.RLock()
# Dynamo keeps its last few attempts, and past a reset. These are all since the last reset.
_attempts: dict[int, Any] = {}
_of_tools: dict[int, Any] = {}  # the attempts and breaks in calls that `set_apart` has seen


def follow() -> list[Any]:
    """Catches up with Dynamo, and returns its attempts and breaks since the last reset."""
    if torch_private.PLACES["eval_frame"] not in sys.modules:
        return []
    with _lock:
        recent = [m for m in torch_private.compilation_metrics() if m.co_name or m.recompile_reason]
        if not torch_private.convert_frame.FRAME_COUNTER:
            recent = []
            _attempts.clear()
        firsts = [at for at, each in enumerate(recent) if each.compile_id == "0/0"]
        if firsts and id(recent[firsts[-1]]) not in _attempts:  # a reset starts the count again
            _attempts.clear()
        _attempts.update((id(each), each) for each in recent[firsts[-1] if firsts else 0 :])
        found = [*_attempts.values(), *torch_private.graph_break_reasons]
        for gone in _of_tools.keys() - set(map(id, found)):
            del _of_tools[gone]
        return found


def uncompiled() -> list[Uncompiled]:
    """Since the last reset, outside the calls of our tools."""
    return _described([each for each in follow() if id(each) not in _of_tools])


@contextlib.contextmanager
def set_apart() -> Iterator[list[Uncompiled]]:
    """What Dynamo leaves inside the block ends up in this list, and not in the report."""
    known = {id(each): each for each in follow()}
    found: list[Uncompiled] = []
    try:
        yield found
    finally:
        with _lock:
            new = {id(each): each for each in follow() if id(each) not in known}
            _of_tools.update(new)
        found += _described(list(new.values()))


def _described(records: Sequence[Any]) -> list[Uncompiled]:
    """One for each cause, and whole functions first, since they cost the most."""
    found: dict[tuple[str, str], Uncompiled] = {}
    entries = filter(None, map(_entry, records))
    for entry in sorted(entries, key=lambda entry: entry.kind != EAGER):
        found.setdefault((entry.source, entry.reason), entry)
    return list(found.values())


def _entry(record: Any) -> Uncompiled | None:
    if hasattr(record, "user_stack"):
        if not record.user_stack:
            return None
        stack = record.user_stack
        frame = next((f for f in reversed(stack) if not _is_torchs(f.filename)), stack[-1])
        function = _function(frame.name, frame.filename, frame.lineno)
        source = _source(frame.filename, frame.lineno)
        return Uncompiled(BREAK, function, source, *_explained(record.reason))
    if not record.co_name:  # Dynamo gave up before it started
        return _over_limit(record.recompile_reason)
    if not record.fail_type:
        return None
    start = record.co_filename, record.co_firstlineno
    path, line = record.fail_user_frame_filename, record.fail_user_frame_lineno
    source = _source(path, line) if path and not _is_torchs(path) else _source(*start)
    explained = _explained(record.fail_reason or record.fail_type)
    return Uncompiled(EAGER, _function(record.co_name, *start), source, *explained)


def _over_limit(guard: str) -> Uncompiled | None:
    """`guard` is the first that failed, such as "0/7: n == 8  # the line that made it"."""
    failures = torch_private.guard_failures.items()
    if not (code := next((code for code, guards in failures if guard in guards), None)):
        return None
    start, condition = (code.co_filename, code.co_firstlineno), guard.partition(": ")[2]
    condition = re.split(r"\s+#|\n", condition)[0]
    reason = f"It has reached the limit of recompiles. The last guard to fail was {condition}"
    return Uncompiled(EAGER, _function(code.co_name, *start), _source(*start), reason, OVER_LIMIT)


def _explained(message: str) -> tuple[str, str]:
    """The reason and the advice."""
    cause, hint = _CAUSE.search(message), _HINT.search(message)
    reason, advice = next((KNOWN[start] for start in KNOWN if message.startswith(start)), ("", ""))
    said = cause[1] if cause else message.partition("\n")[0]
    return (
        reason or re.split(r"(?<=\.) (?=[A-Z])", said)[0].strip(),
        advice or (hint[1].strip() if hint else GENERAL_ADVICE),
    )


def _function(name: str, path: str, line: int) -> str:
    """With its class, since most are called "forward"."""
    if _is_torchs(path):
        return "the model"
    name = re.sub(r"^(torch_dynamo_resume_in_)+(.*?)(_at_\d+)+$", r"\2", name)
    tried: list[CodeType | None] = [ref() for ref in torch_private.convert_frame.input_codes.seen]
    around = {
        code.co_firstlineno: code.co_qualname.rpartition("<locals>.")[2]
        for code in tried
        if code and (code.co_filename, code.co_name) == (path, name) and code.co_firstlineno <= line
    }
    return around[max(around)] if around else name


def _source(path: str, line: int) -> str:
    return "unknown" if _is_torchs(path) else f"{PurePath(path).name}:{line}"


def _is_torchs(path: str) -> bool:
    return PurePath(path).is_relative_to(PurePath(torch.__file__).parent)


def format_uncompiled(entries: Sequence[Uncompiled], most: int = 3) -> list[str]:
    """A paragraph, if there are any."""
    lines = []
    for entry in entries[:most]:
        what = f"runs {entry.function} in eager"
        what = what if entry.kind == EAGER else f"breaks the graph of {entry.function}"
        where = "" if entry.source == "unknown" else f" ({entry.source})"
        lines.append(tables.paragraph(f"PyTorch {what}{where}: {entry.reason}"))
        lines.append(tables.paragraph(entry.advice, "    "))
    if entries[most:]:
        lines.append(f"... and {len(entries) - most} more place(s), which to_dict() lists")
    return ["\n".join(lines)] if lines else []

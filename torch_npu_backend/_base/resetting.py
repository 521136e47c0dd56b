"""What `torch.compiler.reset()` clears."""

import sys
from types import SimpleNamespace

from torch_npu_backend._base import torch_private
from torch_npu_backend._base.notices import forget_warnings
from torch_npu_backend._base.refresh import refresh_weights
from torch_npu_backend._base.report import GraphRecord, records


def reset() -> None:
    records.clear()
    refresh_weights()  # lets go of their programs
    forget_warnings()


_resetter = SimpleNamespace(reset=reset)


def add_record(record: GraphRecord) -> None:
    """Report work until the next reset. Dynamo resets only the backends that `torch.compile` was
    given since the last one, which misses packages, and models that were wrapped before it."""
    if dynamo := sys.modules.get(torch_private.PLACES["eval_frame"]):
        dynamo.cached_backends.setdefault(id(_resetter), _resetter)
    records.append(record)

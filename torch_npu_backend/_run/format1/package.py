"""A loaded package of format 1, which lacks two things that no migration can add: a trace for
sizes of 1, and an NPU's trial."""

from typing import Any

from torch_npu_backend._base.notices import warn_once
from torch_npu_backend._base.options import Options
from torch_npu_backend._base.registry import DEFAULT
from torch_npu_backend._devices.contract import Executable
from torch_npu_backend._run.expressions import Ref, evaluate, symbols_in
from torch_npu_backend._run.files import Contents
from torch_npu_backend._run.format1.margins import WithMargins
from torch_npu_backend._run.manifest import FORWARD
from torch_npu_backend._run.package import Package
from torch_npu_backend._run.plan import Launch

EARLIER = "an earlier version wrote this package"
UNTRIED = (
    f"{EARLIER}, so its NPU programs have had no trial, and the range of the values inside them "
    "is not watched; export it again"
)
NO_VARIANTS = (
    f"{EARLIER}, and at a size of 1 it takes the path that the model takes at larger ones; "
    "export it again"
)


class Format1Package(Package):
    def __init__(self, contents: Contents, options: Options) -> None:
        super().__init__(contents, options)
        manifest = contents.manifest
        if manifest.device != DEFAULT:
            warn_once("package without trial", UNTRIED)
        method = manifest.methods[FORWARD]
        weights = [Ref(name) for bucket in method.buckets() for name in bucket.plan.weights]

        def with_margins(launch: Launch, number: int) -> Executable | None:
            executable, program = self._executables[number], manifest.programs[number]
            if executable is None or program.device != DEFAULT:
                return executable  # an NPU gets a copy of each tensor
            varying = [at for at, value in enumerate(launch.inputs) if value not in weights]
            return WithMargins(executable, varying, program.manifest["updates"])

        self._signature = signature = method.general.signature
        axes = [size for given in signature.inputs if given.tensor for size in given.tensor.shape]
        self._dynamic = [*map(Ref, signature.symbols), *filter(symbols_in, axes)]
        self._with_margins = self._load(method, with_margins) if self._dynamic else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._with_margins:
            sizes = self._signature.sizes(self._signature.leaves(args, kwargs))
            if min(evaluate(self._dynamic, sizes)) <= 1:
                warn_once("package size 1", NO_VARIANTS)
                return self._with_margins(*args, **kwargs)
        return self._forward(*args, **kwargs)

    forward = __call__

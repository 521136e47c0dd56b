"""What a package says of itself. Its JSON has exactly the fields of these classes."""

from collections import Counter
from dataclasses import dataclass

from torch_npu_backend._base.report import Fallback
from torch_npu_backend._run.arguments import Signature
from torch_npu_backend._run.expressions import Json
from torch_npu_backend._run.plan import Plan

FORMAT = 2
FORWARD = "forward"  # the method that calling the model runs


@dataclass(frozen=True)
class Bucket:
    """The plan for some sizes, and what the report says of it."""

    # The least and the greatest value of each of the signature's symbols, or None for all sizes.
    sizes: list[list[int]] | None
    plan: Plan
    regions: int
    ops: dict[str, int]
    fallbacks: list[Fallback]


@dataclass(frozen=True)
class Trace:
    signature: Signature
    buckets: list[Bucket]


@dataclass(frozen=True)
class Variant:
    """For the calls in which some symbols are too small for a method's general trace."""

    fixed: dict[str, int]  # those symbols, with their values
    trace: Trace | None
    refusal: str | None  # why there is no trace


@dataclass(frozen=True)
class Method:
    general: Trace
    variants: list[Variant]

    def buckets(self) -> list[Bucket]:
        traces = (self.general, *(variant.trace for variant in self.variants))
        return [bucket for trace in traces if trace for bucket in trace.buckets]


@dataclass(frozen=True)
class StoredProgram:
    device: str
    example_sizes: list[int]
    files: dict[str, str]  # the member of the archive that holds each
    constants: dict[str, str]  # more of its files, each of which is the bytes of a stored tensor
    manifest: Json  # the device's own


@dataclass(frozen=True)
class WeightFile:
    path: str  # from the package's folder
    bytes: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    made_with: dict[str, str]
    device: str
    options: dict[str, Json]  # those that apply on loading
    methods: dict[str, Method]
    programs: list[StoredProgram]
    state: list[str]  # the stored tensors that some method writes to
    zeros: dict[str, int]  # the sizes in bytes of those that start as zeros, which no file holds
    weight_files: list[WeightFile]

    def plans(self) -> list[Plan]:
        return [bucket.plan for method in self.methods.values() for bucket in method.buckets()]

    def placement(self) -> tuple[int, Counter[str], list[Fallback]]:
        """The regions, ops and fallbacks of one call of each method."""
        firsts = [method.general.buckets[0] for method in self.methods.values()]
        ops: Counter[str] = Counter()
        for bucket in firsts:
            ops.update(bucket.ops)
        return sum(b.regions for b in firsts), ops, [f for b in firsts for f in b.fallbacks]

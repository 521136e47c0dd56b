"""A package's methods as the tables and functions that native/package.h describes."""

from dataclasses import dataclass, field

from npu_codegen.formats.cpp import Tables, braces, integer_literal, string_literal
from torch_npu_backend._deploy.ports import has_same_outputs, input_ports, output_ports
from torch_npu_backend._deploy.steps import Numbering, PlanWriter, WeightNumbers, binding_lines
from torch_npu_backend._deploy.values import place_of
from torch_npu_backend._run.manifest import Method, Trace, Variant

OTHER_OUTPUTS = "its results then differ in number or in dtype, which the C interface can't list"


@dataclass
class MethodWriter:
    tables: Tables
    weights: WeightNumbers
    functions: dict[str, str] = field(default_factory=dict)  # each one's name, by its body
    value_count: int = 0

    def info(self, name: str, method: Method) -> str:
        """Its `NpuMethodInfo`."""
        sides = list(input_ports(method.general.signature).values()), output_ports(method)
        listed = (self.tables.add("NpuTensorInfo", (p.info_code() for p in side)) for side in sides)
        return braces(string_literal(name), *map(len, sides), *listed)

    def method(self, method: Method) -> str:
        ports = input_ports(method.general.signature)
        numbering = Numbering(self.weights, {position: at for at, position in enumerate(ports)})
        variants = [self._variant(method.general, v, numbering) for v in method.variants]
        return braces(self._trace(method.general, numbering), self.tables.add("Variant", variants))

    def _variant(self, general: Trace, variant: Variant, numbering: Numbering) -> str:
        values = (variant.fixed.get(name, -1) for name in general.signature.symbols)
        fixed, trace = self.tables.add("i64", values), variant.trace
        if trace and has_same_outputs(general, trace):
            return braces(fixed, self._trace(trace, numbering), "nullptr")
        return braces(fixed, "nullptr", string_literal(variant.refusal or OTHER_OUTPUTS))

    def _trace(self, trace: Trace, numbering: Numbering) -> str:
        signature, tables = trace.signature, self.tables
        symbols = [
            braces(
                string_literal(place_of(signature, name)),
                numbering.ports[s.input],
                -1 if s.axis is None else s.axis,
                *(s.scale, s.offset, s.smallest, s.min),
                integer_literal(2**63 if s.max is None else s.max),
            )
            for name, s in signature.symbols.items()
        ]
        buckets = []
        for bucket in trace.buckets:
            plan = PlanWriter(bucket.plan, signature, numbering, tables)
            self.value_count = max(self.value_count, plan.value_count)
            ranges = (integer_literal(end) for ends in bucket.sizes or () for end in ends)
            buckets.append(braces(tables.add("i64", ranges), self._function(plan.lines)))
        bind = self._function(binding_lines(signature, numbering))
        row = braces(tables.add("Symbol", symbols), bind, tables.add("Bucket", buckets))
        return tables.add("MethodTrace", [row])

    def _function(self, lines: list[str]) -> str:
        body = "".join(f"  {line}\n" for line in lines)
        return self.functions.setdefault(body, f"steps{len(self.functions)}")

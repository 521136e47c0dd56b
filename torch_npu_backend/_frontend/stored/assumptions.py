"""What tracing assumes of symbolic sizes.

Dynamo guards a graph with all that its shape environment holds once the backend has returned. So a
trace that is skipped must add what it would have added, and may be used only if that is true.
"""

from typing import Any

import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from torch_npu_backend._frontend.stored.values import Unstorable, exact_tree, from_tree, to_tree
from torch_npu_backend._run.expressions import Json


class Assumptions:
    """Made before tracing starts."""

    def __init__(self, environment: ShapeEnv) -> None:
        self.environment = environment
        self.symbols = {symbol.name: symbol for symbol in environment.backed_var_to_val}
        self._guards, self._asserts = len(environment.guards), self._count_asserts()

    def known(self) -> Json:
        """All that tracing can conclude from without adding a guard. It goes in the key."""
        environment = self.environment
        asserts = (
            each.expr for own in environment.deferred_runtime_asserts.values() for each in own
        )
        sets = (asserts, environment.divisible, environment.size_like)
        return [
            [to_tree(guard.expr) for guard in environment.guards],
            [sorted(repr(to_tree(expr)) for expr in exprs) for exprs in sets],
            self._outcome(),
        ]

    def added(self) -> Json:
        """Since this was made."""
        if self._count_asserts() != self._asserts:
            raise Unstorable("it checks sizes while it runs")
        guards = self.environment.guards[self._guards :]
        return {
            "guards": [exact_tree(guard.expr, self.symbols) for guard in guards],
            "outcome": self._outcome(),
        }

    def hold(self, added: Json) -> bool:
        """For the sizes of this call."""
        values = self.environment.backed_var_to_val
        try:
            return all(guard.xreplace(values).doit() is sympy.true for guard in self._read(added))
        except ZeroDivisionError:
            return False

    def install(self, added: Json) -> bool:
        """Of assumptions that `hold`. Whether the symbols have ended up as they did in tracing."""
        for guard in self._read(added):
            self.environment.evaluate_expr(guard)
        return bool(self._outcome() == added["outcome"])

    def _read(self, added: Json) -> list[Any]:
        return [from_tree(tree, self.symbols) for tree in added["guards"]]

    def _outcome(self) -> Json:
        environment = self.environment
        return [
            [name, to_tree(environment.replace(symbol)), to_tree(known.lower), to_tree(known.upper)]
            for name, symbol in sorted(self.symbols.items())
            if (known := environment.var_to_range.get(symbol))
        ]

    def _count_asserts(self) -> int:
        return sum(map(len, self.environment.deferred_runtime_asserts.values()))

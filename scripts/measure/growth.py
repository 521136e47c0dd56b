"""Show how the backend's compile time grows with the size of the graph.

Each graph is random and never repeats itself, so equal kernels save little, and 2% of its nodes
are an op that no device supports. Each compiles in a fresh process with an empty cache. The
backend's time leaves out Dynamo and AOTAutograd; the first call includes them.
"""

import random
import time

import torch

import harness
import torch_npu_backend as npu
import zoo

UNSUPPORTED_SHARE = 0.02
WIDTH = 64
REACH = 8  # how many nodes back a second operand may come from

aten = torch.ops.aten
# On average these shrink differences, so that rounding errors do not grow along the chain.
UNARY = (aten.tanh.default, aten.sigmoid.default, aten.sin.default, aten.neg.default)
WITH_NUMBER = (aten.add.Tensor, aten.mul.Tensor)
BINARY = (aten.add.Tensor, aten.sub.Tensor, aten.maximum.default, aten.minimum.default)

COLUMNS = {
    "nodes": ("nodes", "d"),
    "cpu_ops": ("cpu ops", "d"),
    "regions": ("regions", "d"),
    "kernels": ("kernels", "d"),
    "first_call_seconds": ("first call\ns", ".2f"),
    "compile_seconds": ("backend\ns", ".2f"),
    "ms_per_node": ("backend\nms per node", ".2f"),
}


@torch.library.custom_op("growth::unsupported", mutates_args=())
def unsupported(x: torch.Tensor) -> torch.Tensor:
    return x.flip(-1)


unsupported.register_fake(torch.empty_like)


def random_model(nodes: int, seed: int) -> zoo.Model:
    """A chain of `nodes` ops with short skips. Each uses the one before, so none is dead code."""
    rng = random.Random(seed)
    unsupported_at = set(rng.sample(range(nodes), round(nodes * UNSUPPORTED_SHARE)))
    graph = torch.fx.Graph()
    values, weight = [graph.placeholder("x")], graph.placeholder("weight")
    for index in range(nodes):
        last, draw = values[-1], rng.random()
        if index in unsupported_at:
            value = graph.call_function(torch.ops.growth.unsupported.default, (last,))
        elif draw < 0.05:
            value = graph.call_function(aten.mm.default, (last, weight))
        elif draw < 0.08:
            value = graph.call_function(aten._softmax.default, (last, -1, False))
        elif draw < 0.40:
            value = graph.call_function(rng.choice(UNARY), (last,))
        elif draw < 0.70:
            value = graph.call_function(rng.choice(WITH_NUMBER), (last, rng.uniform(-1, 1)))
        else:
            value = graph.call_function(rng.choice(BINARY), (last, rng.choice(values[-REACH:])))
        values.append(value)
    graph.output(values[-1])
    generator = torch.Generator().manual_seed(seed)
    x, matrix = torch.randn(2, WIDTH, WIDTH, generator=generator)
    module = torch.fx.GraphModule(torch.nn.Module(), graph)
    return zoo.Model(f"{nodes} nodes", module, (x.clone(), matrix / WIDTH**0.5))


@torch.no_grad()
def measure(nodes: int, seed: int, options: harness.Options, tolerance: float) -> harness.Row:
    model = random_model(nodes, seed)
    start = time.perf_counter()
    _, actual = harness.first_call(model, "npu", options)
    seconds = time.perf_counter() - start
    harness.check(f"the graph of {model.name}", actual, harness.eager_result(model), tolerance)
    report = npu.report().to_dict()
    return {
        "nodes": nodes,
        "cpu_ops": report["ops"]["cpu"],
        "regions": report["regions"],
        "kernels": len(report["kernels"]),
        "first_call_seconds": seconds,
        "compile_seconds": report["compile_seconds"],
        "ms_per_node": 1e3 * report["compile_seconds"] / nodes,
    }


def main() -> None:
    parser = harness.argument_parser(__doc__, models=False)
    parser.add_argument(
        "sizes",
        nargs="*",
        type=harness.positive_int,
        default=[500, 1000, 2000, 5000],
        metavar="NODES",
        help="default: 500 1000 2000 5000",
    )
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    arguments = parser.parse_args()
    options = harness.backend_options(arguments, own_cache=True)
    rows = []
    for nodes in sorted(arguments.sizes):
        harness.progress(f"{nodes} nodes: compiling")
        with harness.empty_caches() as environment:
            rows.append(
                harness.in_fresh_process(
                    environment, measure, nodes, arguments.seed, options, arguments.tolerance
                )
            )
    growth = rows[-1]["ms_per_node"] / rows[0]["ms_per_node"]
    if arguments.json:
        harness.print_json(options=options, graphs=rows, per_node_growth=growth)
    else:
        harness.print_table(rows, COLUMNS)
        print(f"\nTime per node, largest graph over smallest: {growth:.2f} (linear: 1 or less).")


if __name__ == "__main__":
    harness.run_script(main)

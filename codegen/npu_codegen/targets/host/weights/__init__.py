"""What a CPU can do with weights before it meets the data: fold, lay out and pack them."""

from collections.abc import Collection

from npu_codegen.analysis.constants import fixed_nodes
from npu_codegen.ir.graph import Graph
from npu_codegen.passes.folding import fold_scales
from npu_codegen.passes.simplify import simplify
from npu_codegen.targets.host import schemas  # noqa: F401 (it registers the packed ops)
from npu_codegen.targets.host.sampled import sample_products
from npu_codegen.targets.host.weights.bytes import fill_words, transform_bytes
from npu_codegen.targets.host.weights.fixed import Split, hoist
from npu_codegen.targets.host.weights.halves import keep_halves
from npu_codegen.targets.host.weights.images import channels_last
from npu_codegen.targets.host.weights.integers import round_in_floats
from npu_codegen.targets.host.weights.matmuls import pack_matmuls
from npu_codegen.targets.host.weights.padding import fold_padding


def is_quantized(graph: Graph) -> bool:
    return any(n.op == "dequantize" and n.inputs[0].op != "quantize" for n in graph.nodes)


def prepare_weights(
    graph: Graph, frozen: Collection[int], halve: bool, vnni: bool, bfloat16_speed: int
) -> Split:
    """`frozen` has the positions of the inputs that may be read once, ahead of the calls. With
    `halve`, their matrices are kept as float16. `vnni` says that the CPU multiplies whole bytes,
    and `bfloat16_speed` how many times as fast as float32 it multiplies bfloat16. The program is
    right on any CPU, whatever they say."""
    has_quantized_weights = is_quantized(graph)
    graph = sample_products(graph)
    if any(node.op == "convolution" for node in graph.nodes):
        graph = fold_padding(graph)
        graph = fill_words(graph, vnni) if frozen and has_quantized_weights else graph
        graph = fold_scales(graph, fixed_nodes(graph, frozen)) if frozen else graph
        graph = keep_halves(channels_last(graph, frozen, halve, vnni), bfloat16_speed)
        graph = transform_bytes(graph) if has_quantized_weights and not vnni else graph
    if not frozen:
        return Split(graph)
    graph = pack_matmuls(graph, fixed_nodes(graph, frozen), halve, vnni)
    if has_quantized_weights:
        graph = simplify(round_in_floats(graph))  # layers that read one tensor round it once
    return hoist(graph, fixed_nodes(graph, frozen))

import torch
from torch import nn

import torch_npu_backend as npu
from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Graph, Output, TensorType
from npu_codegen.program.program import assemble, schedule
from npu_codegen.targets.host.kernels import render_kernel
from support import assert_like_eager


def test_equal_layers_share_one_kernel_and_two_buffers():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(6)))
    assert_like_eager(model, torch.randn(4, 16))
    assert [kernel["launches"] for kernel in npu.report().kernels] == [6]
    assert npu.report().workspace_bytes == 2 * 4 * 16 * 4


def test_equal_constants_are_stored_once():
    type = TensorType(DType.u8, (4,))
    x = ops.graph_input(type, (1,))
    values = [x + ops.constant(type, data) for data in (b"abcd", b"efgh", b"abcd")]
    graph = Graph([x], [Output(value, (1,)) for value in values])
    program = assemble(schedule(graph), lambda kernel: render_kernel(kernel, []))
    assert [blob.data for blob in program.constants] == [b"abcd", b"efgh"]

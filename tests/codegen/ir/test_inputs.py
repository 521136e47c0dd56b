import re

import torch
from torch import nn

import torch_npu_backend as npu
from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Graph, Output, Role, TensorType, rewrite
from npu_codegen.ir.printer import format_graph


def doubling(role, name):
    x = ops.graph_input(TensorType(DType.f32, (3,)), (1,), role, name)
    return rewrite(Graph([x], [Output(x + x, (1,))]), lambda node: node)


def test_a_role_is_in_the_key_and_a_name_only_in_dumps():
    key = format_graph(doubling(Role.weight, "fc.bias"))
    assert key == format_graph(doubling(Role.weight, "head.bias"))
    assert key != format_graph(doubling(Role.argument, "fc.bias"))
    assert "# fc.bias" in format_graph(doubling(Role.weight, "fc.bias"), origins=True)


class Summing(nn.Module):
    def __init__(self):
        super().__init__()
        self.last_norm = nn.LayerNorm(4, bias=False)
        self.register_buffer("total", torch.zeros(4))

    def forward(self, row):
        self.total.add_(self.last_norm(row))
        return self.total * 2


def roles_in(dumps):
    text = "".join(path.read_text() for path in dumps.rglob("*lowered.txt"))
    return {name: role for role, name in re.findall(r"role=(\w+)\)  # (\S+)", text)}


def test_compiling_gives_inputs_their_names_and_roles(tmp_path):
    options = {"device": "host", "dump_dir": str(tmp_path)}
    with torch.no_grad():
        torch.compile(Summing(), backend="npu", options=options)(torch.randn(4))
    assert roles_in(tmp_path) == {"row": "argument", "last_norm.weight": "weight", "total": "state"}


def test_exporting_gives_inputs_their_roles(tmp_path):
    options = {"device": "host", "dump_dir": str(tmp_path)}
    npu.export(Summing(), (torch.randn(4),), tmp_path / "model.npu", options=options)
    assert sorted(roles_in(tmp_path).values()) == ["argument", "state", "weight"]

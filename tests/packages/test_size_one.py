"""PyTorch traces as if dynamic sizes were 2 or more. A package must be right at 1 all the same."""

import itertools

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import torch_npu_backend as npu
from support import placed


def loaded_with(shapes, model, args, folder, **options):
    path = npu.export(model, args, folder / "model.npu", dynamic_shapes=shapes, options=options)
    torch.compiler.reset()
    return npu.load(path)


def test_slices_squeezes_and_branches(tmp_path):
    def function(x):
        results = [x[:2].sum(0), x[-2:] * 2, (x + 1).squeeze(0)]
        return results if x.shape[0] > 1 else {"alone": results}

    loaded = loaded_with([{0: Dim("rows")}], function, (torch.ones(4, 3),), tmp_path)
    rows = torch.randn(7, 3)
    for x in (rows[3:4], rows[3:5], rows):
        assert_close(loaded(x), function(x))
    assert set(placed()) == {"aicore"} and npu.report().builds == 0


def test_each_combination_of_axes_has_its_own_path(tmp_path):
    def function(x, *, extra):
        batch, length = x.shape
        return x * (2 if batch == 1 and length > 1 else 3) + extra["bias"] * (length == 1)

    batch = Dim("batch")
    shapes = {"x": (batch, Dim("length", max=9)), "extra": {"bias": {0: batch}}}
    example = {"extra": {"bias": torch.ones(2, 1)}}
    path = npu.export(
        function, (torch.ones(2, 4),), tmp_path / "p", kwargs=example, dynamic_shapes=shapes
    )
    loaded = npu.load(path)
    for shape in itertools.product((1, 3), (1, 9)):
        x, extra = torch.randn(shape), {"bias": torch.randn(shape[0], 1)}
        assert_close(loaded(x, extra=extra), function(x, extra=extra))
    assert set(placed()) == {"aicore"}
    with pytest.raises(ValueError, match=r"axis 1 of argument 'x' is 10, .* from 1 to 9"):
        loaded(torch.ones(1, 10), extra={"bias": torch.ones(1, 1)})
    with pytest.raises(ValueError, match=r"bias.* must have the shape \[1, 1\]"):
        loaded(torch.ones(1, 3), extra={"bias": torch.ones(2, 1)})


def test_a_size_that_eager_refuses_is_refused_with_the_reason(tmp_path, capfd):
    loaded = loaded_with([{0: Dim("rows")}], lambda x: x[1] + 1, (torch.ones(4, 3),), tmp_path)
    assert not capfd.readouterr().err
    with pytest.raises(ValueError, match=r"axis 0 of argument 'x' is 1: .*index 1"):
        loaded(torch.ones(1, 3))


def test_the_path_for_one_may_assume_more_of_other_sizes(tmp_path):
    def function(x):
        return x.view(-1, 2) * 2 if x.shape[0] == 1 else x * 3

    loaded = loaded_with([(Dim("a"), Dim("b"))], function, (torch.ones(3, 8),), tmp_path)
    for x in (torch.randn(1, 6), torch.randn(2, 5)):
        assert_close(loaded(x), function(x))
    with pytest.raises(ValueError, match="argument 'x'"):
        loaded(torch.ones(1, 5))


def test_derived_axes_and_each_dims_own_minimum(tmp_path):
    def function(x, y):
        return x[:2].sum(0), y[-2:].sum(0)

    rows = Dim("rows", min=2, max=50)
    shapes = [(rows, Dim.DYNAMIC(min=2)), (rows - 1, Dim.DYNAMIC)]
    loaded = loaded_with(shapes, function, (torch.ones(6, 3), torch.ones(5, 4)), tmp_path)
    for count, width in itertools.product((2, 3), (1, 2)):
        x, y = torch.randn(count, 2), torch.randn(count - 1, width)
        assert_close(loaded(x, y), function(x, y))
    with pytest.raises(ValueError, match=r"axis 1 of argument 'x' is 1, .* from 2 up"):
        loaded(torch.ones(3, 1), torch.ones(2, 2))


def test_max_programs_limits_the_traces(tmp_path):
    shapes, args = [[Dim.DYNAMIC] * 2], (torch.ones(2, 3),)
    with pytest.warns(UserWarning, match="needs 4 traces, and max_programs is 3"):
        loaded = loaded_with(shapes, lambda x: x.t(), args, tmp_path, max_programs=3)
    assert loaded(torch.ones(1, 5)).shape == (5, 1)
    with pytest.raises(ValueError, match="larger max_programs"):
        loaded(torch.ones(1, 1))


class Decoder(nn.Module):
    """Only a call with one row writes to the buffer that every call reads."""

    def __init__(self):
        super().__init__()
        self.register_buffer("memory", torch.randn(32, 32))

    def forward(self, x):
        if x.shape[0] == 1:
            self.memory[20:] += x
        return x @ self.memory


@pytest.mark.parametrize(("device", "tolerance"), [("host", 1e-5), ("hexagon", 5e-3)])
def test_all_sizes_share_the_buffers(tmp_path, device, tolerance):
    if not any(found.name == device and found.available for found in npu.devices()):
        pytest.skip(f"needs {device}")
    model, shapes = Decoder(), [{0: Dim("rows", max=3)}]
    loaded = loaded_with(shapes, model, (torch.ones(3, 32),), tmp_path, device=device, freeze=True)
    for rows in (2, 1, 2):
        x = torch.randn(rows, 32)
        got, want = loaded(x), model(x)
        assert (got - want).abs().max() < tolerance * want.abs().max()
    assert npu.report().device == device and placed()["aicore"] >= 1

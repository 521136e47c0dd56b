"""A package's methods share one store of weights and buffers, which the loaded model owns."""

import json

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import torch_npu_backend as npu
from support import placed
from torch_npu_backend._api import cli

X = torch.arange(4.0)


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


class Translator(nn.Module):
    """`encode` fills a memory that `forward` only reads. All three embeddings are one weight."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(24, 16), nn.Linear(16, 24, bias=False)
        self.head.weight = self.embed.weight
        self.encoder, self.decoder = nn.Linear(16, 16), nn.Linear(16, 16)
        self.register_buffer("memory", torch.zeros(4, 16))
        self.register_buffer("hidden", torch.zeros(1, 16))

    def encode(self, source):
        self.memory.copy_(self.encoder(self.embed(source) * 3).tanh())

    def forward(self, token):
        query = self.decoder(self.embed(token) + self.hidden * 3)
        self.hidden.copy_(((query @ self.memory.t()).softmax(-1) @ self.memory - query).tanh())
        return self.head(self.hidden)


def translate(model, source):
    model.encode(source)
    tokens = [torch.tensor([0])]
    for _ in range(6):
        tokens.append(model(tokens[-1]).argmax(-1))
    return torch.cat(tokens).tolist()


@pytest.mark.parametrize("device", ["host", "hexagon"])
def test_an_encoder_and_a_decoder(tmp_path, device, capsys):
    if not any(found.name == device and found.available for found in npu.devices()):
        pytest.skip(f"needs {device}")
    model, (first, second) = Translator(), torch.randint(24, (2, 4))
    options, methods = {"device": device, "freeze": True}, {"encode": {"args": (first,)}}
    path = npu.export(model, (first[:1],), tmp_path / "m.npu", options=options, methods=methods)
    torch.compiler.reset()
    loaded, other = npu.load(path), npu.load(path)
    wanted = [translate(model, source) for source in (first, second)]
    assert [translate(loaded, source) for source in (first, second)] == wanted
    assert wanted[0] != wanted[1] and len(set(wanted[0])) > 2
    assert translate(other, first) == wanted[0]  # its state is its own
    loaded.reset_state()
    assert translate(loaded, first) == wanted[0]
    assert npu.report().device == device and placed()["aicore"] >= 2 * 10

    assert cli.main(["inspect", str(path), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary["methods"]["encode"]["inputs"][0]["name"] == "source"
    assert sorted(summary["state"]) == ["hidden", "memory"]
    if device == "host":  # an NPU's programs hold the weights
        stored = {*model.parameters(), *model.buffers()}
        assert summary["weights"]["bytes"] == sum(tensor.nbytes for tensor in stored)
    assert cli.main(["inspect", str(path)]) == 0 and "encode" in capsys.readouterr().out


class Table(nn.Module):
    """An attribute is a view of a buffer, and a hook applies only to `forward`."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Linear(4, 4)
        self.register_buffer("rows", torch.randn(3, 4))
        self.last = self.rows[2]
        self.register_buffer("calls", torch.zeros(()))
        self.register_forward_hook(lambda module, args, result: result + 100)

    def forward(self, x):
        return x * self.last + self.calls

    def add(self, x, *, times):
        self.rows.add_(x.sum(0) * times)
        self.calls = self.calls + 1
        return self.calls * 2

    def twice(self, x):
        return self(self(x))


def test_views_of_state_assignments_hooks_and_submodules(tmp_path):
    model, shapes = Table(), {"x": {0: Dim("n")}, "times": None}
    methods = {
        "add": {"args": (torch.ones(2, 4),), "kwargs": {"times": 3}, "dynamic_shapes": shapes},
        "twice": {"args": [X]},
        "scale": {"args": (X,)},
    }
    path = npu.export(model, (X,), tmp_path / "m.npu", options={"freeze": True}, methods=methods)
    with torch.inference_mode():
        loaded = npu.load(path)
    before = model(X)
    assert_close(loaded(X), before)
    for x in (torch.randn(5, 4), torch.randn(1, 4)):
        assert_close(loaded.add(x, times=3), model.add(x, times=3))
        for name in ("__call__", "twice", "scale"):
            assert_close(getattr(loaded, name)(X), getattr(model, name)(X))
    loaded.reset_state()
    assert_close(loaded(X), before)
    assert set(placed()) == {"aicore"} and {"add", "twice", "reset_state"} <= set(dir(loaded))
    with pytest.raises(TypeError, match="'times' is missing"):
        loaded.add(x)
    with pytest.raises(AttributeError, match="no method 'ad', only forward, add, twice, scale"):
        loaded.ad(x)


class Delay(nn.Module):
    """It keeps its state by assignment, in itself and in a submodule."""

    def __init__(self):
        super().__init__()
        self.inner, self.plain = nn.Module(), torch.zeros(4)
        self.register_buffer("oldest", torch.ones(4))
        self.inner.register_buffer("older", torch.full((4,), 2.0))
        self.inner.register_buffer("old", torch.full((4,), 3.0))

    def forward(self, x):
        inner, dropped = self.inner, self.oldest
        self.oldest, inner.older, inner.old = inner.older, inner.old, x + self.plain
        return dropped, self.oldest[1:]

    def clear(self):
        self.inner.old = torch.zeros(4)

    def grow(self, x):
        self.inner.old = torch.cat([self.inner.old, x])

    def remember(self, x):
        self.plain = x * 2


def test_an_assignment_to_any_buffer_is_kept(tmp_path):
    model = Delay()
    loaded = npu.load(npu.export(model, (X,), tmp_path / "m.npu", methods={"clear": {}}))
    for step in range(6):
        if step == 2:
            loaded.clear(), model.clear()
        assert_close(loaded(X * step), model(X * step))
    assert placed()["aicore"] and not model._forward_hooks and not model._forward_pre_hooks


@pytest.mark.filterwarnings("ignore:The tensor attribute")
@pytest.mark.parametrize(("method", "tensor"), [("grow", "inner.old"), ("remember", "plain")])
def test_state_that_a_package_cannot_keep_is_named(tmp_path, method, tensor):
    with pytest.raises(npu.UnsupportedError, match=f"{method} replaces the tensor '{tensor}'"):
        npu.export(Delay(), (X,), tmp_path / "m.npu", methods={method: {"args": (X,)}})


@pytest.mark.parametrize(
    ("methods", "error", "message"),
    [
        (["add"], TypeError, "methods must be a dict"),
        ({Table.add: {}}, TypeError, "must be names, not function"),
        ({"twise": {"args": (X,)}}, npu.OptionError, "no method 'twise'; did you mean 'twice'"),
        ({"rows": {}}, npu.OptionError, "no method 'rows'"),
        ({"forward": {"args": (X,)}}, npu.OptionError, "always exported"),
        ({"reset_state": {}}, npu.OptionError, "keeps 'reset_state'"),
        ({"twice": (X,)}, TypeError, "'twice': give a dict"),
        (
            {"twice": {"arg": (X,)}},
            npu.OptionError,
            "'twice': unknown key 'arg'; did you mean 'args'",
        ),
        ({"twice": {"args": X}}, TypeError, "'twice': args must be a tuple"),
        ({"add": {"args": (X,)}}, TypeError, "'add': missing a required .*'times'"),
        ({"twice": {"args": (X[:3],)}}, npu.UnsupportedError, "'twice': torch.export can't trace"),
    ],
)
def test_bad_methods(tmp_path, methods, error, message):
    with pytest.raises(error, match=message):
        npu.export(Table(), (X,), tmp_path / "m.npu", methods=methods)
    assert not list(tmp_path.iterdir())


class Total(nn.Module):
    def __init__(self, start, update):
        super().__init__()
        self.register_buffer("total", start)
        self.update = update

    def forward(self, x):
        return self.step(x)

    def step(self, x):
        self.total = self.update(self.total, x)
        return x + self.total


@pytest.mark.parametrize(
    ("start", "update"),
    [(torch.tensor(0), lambda old, x: old + x.mean()), (torch.ones(4), lambda old, x: old.sum())],
    ids=["dtype", "shape"],
)
def test_a_buffer_of_the_model_itself_must_keep_its_type(tmp_path, start, update):
    with pytest.raises(npu.UnsupportedError, match="replaces the tensor 'total'"):
        npu.export(Total(start, update), (torch.rand(4),), tmp_path / "m.npu")


def test_a_buffer_that_is_never_read_may_change_its_shape(tmp_path):
    model, x = Total(torch.zeros(1), lambda old, x: x.mean()), torch.rand(4)
    loaded = npu.load(npu.export(model, (x,), tmp_path / "m.npu"))
    assert torch.equal(model.total, torch.zeros(1))
    assert_close(loaded(x), model(x))


def test_a_bound_method_keeps_the_state_of_its_module(tmp_path):
    model, x = Total(torch.ones(4), torch.add), torch.rand(4)
    loaded = npu.load(npu.export(model.step, (x,), tmp_path / "m.npu"))
    for _ in range(3):
        assert_close(loaded(x), model.step(x))


@pytest.mark.parametrize("behind_a_function", [False, True])
@pytest.mark.filterwarnings("ignore:The tensor attribute")
def test_state_in_a_plain_attribute_is_refused_and_left_whole(tmp_path, behind_a_function):
    class Plain(nn.Module):
        def forward(self, x):
            self.total = self.total + x
            return self.total * 2

    model = Plain()
    model.total = start = torch.ones(4)
    exported = (lambda x: model(x)) if behind_a_function else model
    with pytest.raises(npu.UnsupportedError, match=r"replaces the tensor '.*total'"):
        npu.export(exported, (torch.rand(4),), tmp_path / "m.npu")
    assert model.total is start


def test_state_behind_a_function_is_refused_and_left_whole(tmp_path):
    model = Total(start := torch.ones(4), torch.add)
    with pytest.raises(npu.UnsupportedError, match=r"replaces the tensor '<Total .*>\.total'"):
        npu.export(lambda x: model(x), (torch.rand(4),), tmp_path / "m.npu")
    assert model.total is start
    assert torch.equal(start, torch.ones(4))

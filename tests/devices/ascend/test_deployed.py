"""One package, deployed and built once, and called in this process, where the double is."""

import functools
import os
import shutil
import subprocess
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import deploy_support
import torch_npu_backend as npu
import zoo
from ascend_double import toolkit
from deploy_support import BAD_INDEX, DEVICE_ERROR, Deployed, Failure
from npu_codegen.targets.ascend import dispatch
from quantization_support import Stored
from state_support import Decoder, tokens
from support import placed

pytestmark = pytest.mark.skipif(
    not (shutil.which("cmake") and toolkit.compiler_folder()),
    reason="needs CMake and Huawei's compiler",
)
same = functools.partial(torch.testing.assert_close, rtol=0, atol=0)
SHORT, LONG, WORDS = 6, 512, 4000


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        transformers = zoo.hugging_face()
        sizes = {"hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 16}
        config = transformers.BertConfig(
            vocab_size=WORDS, **sizes, num_hidden_layers=1, num_attention_heads=2
        )
        self.encoder = transformers.BertModel(config, add_pooling_layer=False)
        self.short, self.long, self.packed = Decoder(SHORT), Decoder(LONG), Stored(8, 64, 32, -8, 7)

    def forward(self, ids, mask):
        return self.encoder(ids, mask).last_hidden_state

    def prompt(self, x):
        return self.short(x)

    def helped(self, x):
        """The CPU has float64 between two regions, and writes to a cache that is on the card."""
        keys = self.short.layers[0].keys
        keys.copy_(keys.double() * 0.7)
        product = self.packed(x, torch.tensor([1]))[0]
        return (product.double() * 0.7).half() @ x[:, :8].T

    def given(self, cache, at, x):
        cache.index_copy_(0, at, x * 2)
        return x @ cache.T


def words(count):
    return torch.randint(WORDS, (1, count)), (torch.arange(count) != 1).long()[None]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder, length = tmp_path_factory.mktemp("déploy ascend"), {1: Dim("n", max=16)}
    examples = {
        "short": (tokens(1),),
        "long": (tokens(1),),
        "prompt": (tokens(4),),
        "helped": (torch.randn(2, 64).half(),),
        "given": (tokens(9), torch.tensor([1]), tokens(1)),
    }
    fused = dispatch._fused
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        # Kernels take most of the time, so only those of one shape are built.
        patch.setattr(dispatch, "_fused", lambda n: fused(n) if n.shape == (1, 16) else None)
        patch.setenv("ASCEND_HOME_PATH", str(folder / "nowhere"))
        options = {"device": "ascend", "soc": "910B1", "buckets": [8, 16]}
        package = npu.export(
            Everything().eval(),
            words(5),
            folder / "all.npu",
            dynamic_shapes=[length, length],
            methods={name: {"args": args} for name, args in examples.items()},
            options=options,
        )
        assert deploy_support.deploy(package, folder / "app") == 0
    compiler = toolkit.compiler_folder() / "bin/bishengir-compile"
    settings = [f"-DNPU_CANN={toolkit.root()}", f"-DNPU_KERNEL_COMPILER={compiler}"]
    deploy_support.build(folder / "app", folder / "build", options=[*settings, "-DNPU_SOC= 910b3"])
    library, weights = folder / "build/libnpu_all.so", folder / "app/all.weights"
    opened = functools.partial(Deployed, library, "all", weights)
    return types.SimpleNamespace(folder=folder, package=package, open=opened, weights=weights)


def test_the_answers_are_those_of_python(project, cann):
    calls = [("forward", words(count)) for count in (3, 8, 13)]
    calls += [("prompt", (tokens(4),)), ("short", (tokens(1),))]
    calls += [("helped", (torch.randn(2, 64).half(),)), ("short", (tokens(1),))]
    loaded = npu.load(project.package)
    wanted = [getattr(loaded, name)(*args) for name, args in calls]
    assert set(placed()) == {"aicore", "cpu"}
    cann.calls.clear(), cann.kernels.clear()
    with project.open() as model:
        for _ in range(2):
            for (name, args), want in zip(calls, wanted, strict=True):
                same(model(*args, method=name), [want])
            model.reset_state()
    assert cann.calls["aclnnWeightQuantBatchMatmulV2"] and cann.calls["aclnnInplaceScatterUpdate"]
    assert {kernel.blocks for kernel in cann.kernels} == {40}  # for the chip that CMake was told


def test_weights_are_sent_once_and_each_instance_has_its_own_state(project, cann):
    table, x = WORDS * 32 * 4, tokens(1)
    with project.open() as first:
        assert table < cann.uploaded < project.weights.stat().st_size < 1.2 * table
        answers = [first(x, method="short") for _ in range(2)]
        for _ in range(2):  # the second may get the first's addresses
            with project.open() as other:
                other(*words(13))
                same([other(x, method="short") for _ in range(2)], answers)
                other(tokens(1), method="short")
    assert cann.uploaded < 1.2 * table


def test_a_token_moves_the_same_bytes_for_any_cache(project, cann):
    def moved(method):
        before = cann.uploaded, cann.downloaded, cann.calls["aclrtMalloc"]
        model(tokens(1), method=method)
        return tuple(
            np.subtract((cann.uploaded, cann.downloaded, cann.calls["aclrtMalloc"]), before)
        )

    with project.open() as model:
        assert moved("long")[0] > LONG * tokens(1).nbytes
        moved("short")
        sent, fetched, allocations = moved("long")
        assert moved("short") == (sent, fetched, allocations)
        assert sent > 0 and fetched > 0 and allocations == 0


def test_a_cache_that_the_app_owns(project, cann):
    ours, eagers = torch.zeros(9, 16), torch.zeros(9, 16)
    with project.open() as model:
        for row in (2, 5):
            rest = torch.tensor([row]), tokens(1)
            want = Everything.given(None, eagers, *rest)
            torch.testing.assert_close(model(ours, *rest, method="given"), [want])
            same(ours.add_(1), eagers.add_(1))


@pytest.mark.parametrize(
    "failing", [None, "aclrtMemcpy", "aclnnMatmul", "aclDestroyTensor", "aclrtSynchronizeStream"]
)
def test_a_call_that_fails_leaves_the_state(project, cann, failing):
    first, second = tokens(4), tokens(1)
    with project.open() as model, project.open() as spared:
        same(model(first, method="prompt"), spared(first, method="prompt"))
        cann.failing = failing and (failing, 1)
        cause = f"{failing} returned 507899" if failing else "out of range.*short.layers.0.keys"
        with pytest.raises(Failure, match=cause) as failure:
            model(tokens(4), method="prompt")
        assert failure.value.status == (DEVICE_ERROR if failing else BAD_INDEX)
        same(model(second, method="short"), spared(second, method="short"))


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("devices", 0, "finds no Ascend device"),
        ("chip", b"Ascend910B1", "built for the chip Ascend910B3, .* -DNPU_SOC=Ascend910B1"),
        ("chip", b"Ascend310P3", "this is Ascend310P3, on which it can't run"),
        ("failing", ("aclInit", 1), "aclInit returned 507899: an injected failure"),
        ("failing", ("aclrtMalloc", 3), r"aclrtMalloc of \d+ bytes returned 507899"),
        ("failing", ("aclrtCreateStream", 4), "aclrtCreateStream returned 507899"),
    ],
)
def test_open_says_what_is_wrong_with_the_card(project, cann, name, value, cause):
    setattr(cann, name, value)
    with pytest.raises(Failure, match=cause) as failure:
        project.open()
    assert failure.value.status == DEVICE_ERROR and not cann.leaks()


def test_an_app_on_another_card_stays_there(project, cann):
    cann.devices = 2
    cann.aclrtSetDevice(1)
    with project.open() as model:
        model(tokens(1), method="short")
        assert cann.card() == 1
    assert cann.card() == 1 and cann.calls["aclnnMatmul"]


def test_without_cann(project, no_cann, tmp_path):
    np.save(tmp_path / "x.npy", tokens(1).numpy())
    command = [project.folder / "build/npu_run", "--method", "short", tmp_path / "x.npy"]
    done = subprocess.run([*command, "-o", tmp_path], capture_output=True, text=True)
    assert done.returncode == 1
    assert f"libascendcl.so is not in {os.environ['ASCEND_HOME_PATH']}" in done.stderr
    with pytest.raises(AssertionError, match=r"acl\.h is not in[\s\S]*NPU_CANN"):
        deploy_support.build(project.folder / "app", tmp_path / "build")

import errno
import re
from pathlib import Path

import pytest
import torch

import torch_npu_backend as npu
from support import assert_like_eager, compiled


def double(x):
    return x * 2


def test_every_stage_is_written_in_order_even_when_the_cache_is_warm(tmp_path):
    for options in ({}, {"dump_dir": tmp_path}, {"dump_dir": tmp_path}):
        torch.compiler.reset()
        assert_like_eager(double, torch.randn(5), options=options)
    first, second = sorted(tmp_path.iterdir())
    assert (first.name, second.name) == ("inference0", "inference1")
    stages = {path.name: path.read_text() for path in sorted(first.rglob("*.*"))}
    assert all(re.match(r"\d\d_", name) for name in stages)
    assert [name[3:] for name in stages] == [
        "aten.txt",
        "partition.txt",
        "page.html",
        "lowered.txt",
        "simplified.txt",
        "program.txt",
        "kernels.cpp",
    ]
    *texts, source = stages.values()
    assert all("aten.mul.Tensor" in text for text in texts)
    assert "npu_run" in source


def test_an_unwritable_dump_dir_is_a_bad_option(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(npu.OptionError, match="dump_dir"):
        compiled(double, dump_dir=tmp_path / "file")(torch.randn(5))


def test_a_full_disk_under_dump_dir_is_not_taken_for_a_bug(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(npu.OptionError, match=r"dump_dir.*No space"):
        compiled(double, dump_dir=tmp_path)(torch.randn(5))


def test_users_names_never_reach_generated_source(tmp_path):
    path = tmp_path / "zebra è.py"
    path.write_text(
        "def zebra_function(zebra_input, int, zebra_layers):\n"
        "    zebra_é = zebra_input * int  # zebra */\n"
        "    return [zebra(zebra_é) for zebra in zebra_layers.values()]\n",
        encoding="utf-8",
    )
    namespace = {}
    exec(compile(path.read_text(encoding="utf-8"), str(path), "exec"), namespace)
    layers = torch.nn.ModuleDict({"zebra layer; #error": torch.nn.LayerNorm(4)})
    arguments = torch.randn(3, 4), torch.randn(4), layers
    options = {"dump_dir": tmp_path / "dump", "cache_version": "zebra"}
    assert_like_eager(namespace["zebra_function"], *arguments, options=options)
    (source,), (program,) = tmp_path.rglob("*.cpp"), tmp_path.rglob("*program.txt")
    assert "zebra" not in source.read_text().lower()
    assert "zebra è.py:2" in program.read_text(encoding="utf-8")


@torch.no_grad()
def test_the_vendors_model_can_be_loaded_even_when_the_cache_is_warm(tmp_path):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    model, x = torch.nn.Linear(64, 64), torch.randn(4, 64)
    for options in ({}, {"dump_dir": tmp_path}):
        torch.compiler.reset()
        compiled(model, device="hexagon", **options)(x)
    (path,) = tmp_path.rglob("*.onnx")
    onnx.checker.check_model(onnx.load(path))
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (port,) = session.get_inputs()
    result = session.run(None, {port.name: x.half().numpy().reshape(port.shape)})[0]
    torch.testing.assert_close(
        torch.from_numpy(result).float().view(4, 64), model(x), rtol=0, atol=1e-2
    )

"""What later releases must keep. Add to these tables, and never change or remove an entry."""

import dataclasses
import inspect
import pickle
import pkgutil

import pytest
import torch

import torch_npu_backend as npu
from torch_npu_backend._base.options import Options

FUNCTIONS = {
    "clear_float_status": "()",
    "compare": "(model, *args, options=None, kwargs=None, tolerance=None)",
    "custom_kernel": "(op, *, symbol, source=None, library=None)",
    "devices": "()",
    "estimate": "(model, *args, options=None, kwargs=None)",
    "export": "(model, args, path, *, kwargs=None, dynamic_shapes=None, weights='internal', "
    "options=None, methods=None)",
    "float_status": "()",
    "load": "(path, *, options=None)",
    "profile": "()",
    "quantize": "(model, calibration=(), *, scheme, exempt=(), group_size=32, reduce_range=None)",
    "refresh_weights": "()",
    "report": "()",
}
ERRORS = ["OptionError", "UnsupportedError", "CompileError", "DeviceError", "PackageError"]
OPTIONS = """
    device soc fallback cpu_ops min_region_size freeze precision shapes buckets max_programs
    streams power
    priority bandwidth op_packages tune check_overflow cache_dir cache_version cache_max_bytes
    dump_dir cpu_modules
"""
REPORT = """
    device mode graphs regions builds cache_hits ops fallbacks taken_over guarded rescaled kernels
    tasks workspace_bytes peak_live_bytes compile_seconds modules uncompiled careful in_place
    sensitive
"""
OP_ERROR = "op source module error mismatch snr_db eager_range device_range"
TASK = "name kind mode ops module source thread stream start_us duration_us flops bytes"


def fields_of(value):
    return {field.name for field in dataclasses.fields(value)}


def test_nothing_else_is_public():
    public = {name for name in dir(npu) if not name.startswith("_")}
    assert public == set(npu.__all__) == {*FUNCTIONS, *ERRORS, "NpuError", "backend"}
    assert all(module.name.startswith("_") for module in pkgutil.iter_modules(npu.__path__))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_signatures(name):
    parameters = inspect.signature(getattr(npu, name)).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    assert str(bare) == FUNCTIONS[name]


@pytest.mark.parametrize("name", ERRORS)
def test_errors_go_by_their_public_names(name):
    error = pickle.loads(pickle.dumps(getattr(npu, name)("why")))
    assert isinstance(error, npu.NpuError)
    assert repr(type(error)) == f"<class 'torch_npu_backend.{name}'>"


def test_options():
    assert fields_of(Options) == set(OPTIONS.split())


def test_results():
    x = torch.randn(4)
    with npu.profile() as profile:
        torch.compile(lambda x: x.tanh(), backend="npu")(x)
    assert npu.report().ops["aicore"] == 1
    assert set(npu.report().to_dict()) == set(REPORT.split())
    assert set(profile.to_dict()["tasks"][0]) == set(TASK.split())
    assert fields_of(npu.devices()[0]) == {"name", "available", "mode", "reason"}
    assert fields_of(npu.float_status()) == {"overflow", "op", "source"}
    (op,) = npu.compare(lambda x: x.tanh(), x).ops
    assert fields_of(op) == set(OP_ERROR.split())

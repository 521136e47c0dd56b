"""Builds deployed projects, and calls their C interface as an app would."""

import ctypes
import shutil
import subprocess
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p

import torch

from torch_npu_backend._api.cli import main

OK, BAD_ARGUMENT, BAD_WEIGHTS, NO_MEMORY, BAD_INDEX, BAD_VALUE, DECLINED, DEVICE_ERROR = range(8)
TYPES = {torch.int32: 0, torch.int64: 0, torch.uint8: 1, torch.bfloat16: 4, torch.bool: 6}
TYPES |= dict.fromkeys((torch.float16, torch.float32, torch.float64), 2)


def deploy(package, folder, *more):
    return main(["deploy", str(package), str(folder), *more])


def build(source, folder, *targets, options=()):
    """For one kind of CPU, and with the runtime unoptimised, to save time."""
    kind = "avx2" if torch.cpu.get_capabilities().get("avx2") else "baseline"
    quick = [f"-DNPU_CPU_BUILDS={kind}", "-DCMAKE_BUILD_TYPE=None", *options]
    generator = ["-G", "Ninja"] if shutil.which("ninja") else []
    for command in (
        ["cmake", "-S", source, "-B", folder, *generator, *quick],
        ["cmake", "--build", folder, "--parallel", "2", "--target", *(targets or ["all"])],
    ):
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def struct(**fields):
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


Type = struct(code=ctypes.c_uint8, bits=ctypes.c_uint8, lanes=ctypes.c_uint16)
Sizes = POINTER(c_int64)
Tensor = struct(
    data=c_void_p,
    device=c_int32 * 2,
    ndim=c_int32,
    dtype=Type,
    shape=Sizes,
    strides=Sizes,
    byte_offset=c_int64,
)
Info = struct(
    name=c_char_p, dtype=Type, ndim=c_int32, shape=c_int64 * 12, bytes=c_int64, is_written=c_int32
)
MethodInfo = struct(
    name=c_char_p,
    input_count=c_int32,
    output_count=c_int32,
    inputs=POINTER(Info),
    outputs=POINTER(Info),
)
Options = struct(
    size=c_size_t,
    weights_path=c_char_p,
    weights=c_void_p,
    weights_bytes=c_size_t,
    threads=c_int32,
    rest=c_void_p * 5,
    cache_folder=c_char_p,
    soc=c_char_p,
)
Call = CFUNCTYPE(c_int, c_void_p, c_char_p, c_void_p, c_int32, c_void_p, c_int32)
Api = struct(
    version=c_int32,
    device=c_char_p,
    method_count=c_int32,
    methods=POINTER(MethodInfo),
    open=CFUNCTYPE(c_int, c_void_p, c_void_p),
    output_info=Call,
    run=Call,
    reset_state=CFUNCTYPE(c_int, c_void_p),
    last_error=CFUNCTYPE(c_char_p),
    close=CFUNCTYPE(None, c_void_p),
    fallbacks=CFUNCTYPE(c_int32, c_void_p, c_void_p),
)


class Failure(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


def tensors(values):
    def one(x):
        shape, strides = ((c_int64 * x.dim())(*sizes) for sizes in (x.shape, x.stride()))
        dtype = Type(TYPES[x.dtype], 8 * x.itemsize, 1)
        return Tensor(x.data_ptr(), (1, 0), x.dim(), dtype, shape, strides)

    return (Tensor * len(values))(*map(one, values))


class Deployed:
    def __init__(self, library, name, weights, threads=2, **more):
        entry = getattr(ctypes.CDLL(str(library)), f"npu_{name}_api")
        entry.restype = POINTER(Api)
        self.api, self.handle = entry(1).contents, c_void_p()
        self.methods = {m.name.decode(): m for m in self.api.methods[: self.api.method_count]}
        options = Options(ctypes.sizeof(Options), bytes(weights), threads=threads, **more)
        self.check(self.api.open(ctypes.byref(options), ctypes.byref(self.handle)))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.api.close(self.handle)

    def check(self, status):
        if status:
            raise Failure(status, self.api.last_error().decode())

    def __call__(self, *inputs, method="forward", outputs=None):
        given = self.handle, method.encode(), tensors(inputs), len(inputs)
        if outputs is None:
            infos = (Info * self.methods[method].output_count)()
            self.check(self.api.output_info(*given, infos, len(infos)))
            dtypes = {(code, 8 * dtype.itemsize): dtype for dtype, code in TYPES.items()}
            outputs = [
                torch.empty(info.shape[: info.ndim], dtype=dtypes[info.dtype.code, info.dtype.bits])
                for info in infos
            ]
        self.check(self.api.run(*given, tensors(outputs), len(outputs)))
        return outputs

    def fallbacks(self):
        why = c_char_p()
        return self.api.fallbacks(self.handle, ctypes.byref(why)), why.value.decode()

    def reset_state(self):
        self.check(self.api.reset_state(self.handle))

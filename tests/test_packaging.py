import json
import os
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]

PROGRAM = """
import json
import torch

def function(x, weight):
    return torch.relu(x @ weight + 1)

# The package is not imported yet: the wheel's entry point has to find it.
result = torch.compile(function, backend="npu")(torch.tensor([[1.0, -2.0]]), 3 * torch.eye(2))

import npu_codegen
import torch_npu_backend as npu

files = [npu.__file__, npu_codegen.__file__]
print(json.dumps({"result": result.tolist(), "report": npu.report().to_dict(), "files": files}))
"""


def python(*arguments, **keywords):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **keywords)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_wheel_works_outside_the_checkout(tmp_path):
    target = tmp_path / "paquets installés"
    python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, CHECKOUT)
    (wheel,) = tmp_path.glob("*.whl")
    python("-m", "pip", "install", "--no-deps", "--target", target, wheel)

    # An empty cache forces a build, which needs the C++ headers to be in the wheel.
    environment = os.environ | {
        "PYTHONPATH": str(target),
        "TORCH_NPU_BACKEND_CACHE_DIR": str(tmp_path / "cache"),
        "TORCH_NPU_BACKEND_DEVICE": "host",
    }
    child = json.loads(python("-c", PROGRAM, cwd=tmp_path, env=environment))

    assert child["result"] == [[4.0, 0.0]]
    report = child["report"]
    assert (report["regions"], report["builds"]) == (1, 1)
    assert report["ops"]["aicore"] == sum(report["ops"].values()) > 0
    assert [Path(file).parents[1] for file in child["files"]] == [target, target]

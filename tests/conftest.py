import functools
import gc
import os

import pytest
import torch
import torch._export.utils

from npu_codegen.ir.graph import GRAPH_CHECKS
from npu_codegen.ir.verifier import verify

# Before anything imports those libraries, here or in a child process.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")

# Compiling allocates much and frees little. By default a tenth of its time goes on collections.
gc.set_threshold(20_000, 10, 100)


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that PyTorch and transformers have imported


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """No test reads the user's cache or settings."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("TORCH_NPU_BACKEND_")]:
            patch.delenv(name)
        patch.delenv("MINDSPORE_LITE_HOME", raising=False)  # the tests that need it set it again
        patch.setenv("TORCH_NPU_BACKEND_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def list_composite_ops_once():
    """torch.export looks up all of C++'s composite ops for each namespace, in every trace."""
    utils = torch._export.utils
    utils._materialize_cpp_cia_ops = functools.cache(utils._materialize_cpp_cia_ops)


@pytest.fixture(scope="session", autouse=True)
def verify_after_every_pass():
    GRAPH_CHECKS.add(verify)


@pytest.fixture(autouse=True)
def fresh_state():
    torch.compiler.reset()
    torch.manual_seed(11)
    yield
    torch.compiler.reset()

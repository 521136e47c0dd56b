import pytest
import torch

from ascend_double import toolkit


@pytest.fixture
def device(request):
    """An NPU, by an indirect parameter. Dynamo may leave no call to eager."""
    with torch.compiler.config.patch(fail_on_recompile_limit_hit=True), torch.no_grad():
        if request.param == "ascend":
            if not toolkit.compiler_folder():
                pytest.skip("Huawei's compiler comes with the ascend extra, for Linux only")
            with toolkit.installed():
                yield request.param
        else:
            pytest.importorskip("onnxruntime_qnn")
            yield request.param

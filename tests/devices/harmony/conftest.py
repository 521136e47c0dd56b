import os
import platform
from pathlib import Path

import pytest

FETCHED = Path(__file__).parents[3] / ".mindspore_lite"
HOME = Path(os.environ.get("MINDSPORE_LITE_HOME") or FETCHED).expanduser().absolute()


@pytest.fixture(scope="module")
def runtime():
    """Huawei's own. Where it can run, its absence is a failure, so that CI can't pass without."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("Huawei's CPU runtime is only for x86-64 Linux")
    assert HOME.is_dir(), f"fetch the runtime: python scripts/fetch_mindspore_lite.py {HOME}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINDSPORE_LITE_HOME", str(HOME))
        patch.setenv("GLOG_v", "4")
        yield HOME

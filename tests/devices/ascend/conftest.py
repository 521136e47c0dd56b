import pytest

from ascend_double import toolkit


@pytest.fixture
def huawei_compiler():
    if not toolkit.compiler_folder():
        pytest.skip("Huawei's compiler comes with the ascend extra, for Linux only")


@pytest.fixture
def cann(huawei_compiler):
    """The double's runtime. A misuse of it, or a leak, fails the test."""
    with toolkit.installed() as runtime:
        yield runtime


@pytest.fixture
def no_cann(monkeypatch, tmp_path):
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path / "nowhere"))
    monkeypatch.delenv("ASCEND_TOOLKIT_HOME", raising=False)


@pytest.fixture
def refusing_compiler(cann):
    """CANN gets a compiler of its own, which is preferred, and which takes no kernel."""
    path = toolkit.root() / "bin/bishengir-compile"
    path.write_text("#!/bin/sh\necho 'kernel.mlir:1:1: error: not today' >&2\nexit 1\n")
    path.chmod(0o755)
    yield
    path.unlink()

import pytest

from torch_npu_backend._base import registry


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(entry):
        (metadata := tmp_path / "toy-1.dist-info").mkdir()
        (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text(f"[{registry.GROUP}]\n{entry}\n")
        monkeypatch.syspath_prepend(tmp_path)
        registry.device_entry_points.cache_clear()

    yield install
    registry.device_entry_points.cache_clear()

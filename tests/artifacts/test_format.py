import io
import zipfile

import pytest

from torch_npu_backend._base import artifact as archive
from torch_npu_backend._base.artifact import Artifact, Damaged, pack, unpack

KEY = "a" * 64
ARTIFACT = Artifact({"kernels": [{"name": "é"}]}, {"code": bytes(range(256)), "sub/empty": b""})


def test_round_trip():
    assert unpack(pack(ARTIFACT, KEY), KEY) == ARTIFACT


def test_it_is_a_zip_archive_without_timestamps():
    with zipfile.ZipFile(io.BytesIO(pack(ARTIFACT, KEY))) as archive:
        assert archive.read("code") == ARTIFACT.files["code"]
        assert {member.date_time for member in archive.infolist()} == {(1980, 1, 1, 0, 0, 0)}


def test_every_changed_byte_is_noticed():
    data = pack(ARTIFACT, KEY)
    for at in range(len(data)):
        with pytest.raises(Damaged):
            unpack(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :], KEY)


def test_every_wrong_length_is_noticed():
    data = pack(ARTIFACT, KEY)
    for wrong in [*(data[:length] for length in range(len(data))), data + b"\0"]:
        with pytest.raises(Damaged):
            unpack(wrong, KEY)


def test_another_key_is_refused():
    with pytest.raises(Damaged, match="another program"):
        unpack(pack(ARTIFACT, KEY), "b" * 64)


def test_another_format_is_refused(monkeypatch):
    data = pack(ARTIFACT, KEY)
    monkeypatch.setattr(archive, "CACHE_FORMAT", archive.CACHE_FORMAT + 1)
    with pytest.raises(Damaged):
        unpack(data, KEY)

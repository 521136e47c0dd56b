import io
import sys
import time

import pytest
import torch

from support import assert_like_eager
from torch_npu_backend._base.notices import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "seconds", "shown"),
    [(Terminal, 5, True), (Terminal, 0, False), (io.StringIO, 5, False)],
)
def test_progress_shows_for_long_builds_on_a_terminal(monkeypatch, stream, seconds, shown):
    now = [time.time()]
    monkeypatch.setattr("tqdm.std.time", lambda: now[0])
    monkeypatch.setattr(sys, "stderr", stream())
    with progress("building kernels", 2) as bar:
        now[0] += seconds
        bar.update()
    assert ("npu: building kernels" in sys.stderr.getvalue()) == shown


def test_a_build_prints_nothing_to_a_pipe(capfd):
    assert_like_eager(lambda x: x * 2, torch.randn(5), options={"cache_dir": None})
    assert capfd.readouterr() == ("", "")


def test_a_build_works_without_a_stderr(monkeypatch):
    """As under pythonw, or in a service."""
    now = [time.time()]
    monkeypatch.setattr("tqdm.std.time", lambda: now[0])
    monkeypatch.setattr(sys, "stderr", None)
    with progress("building kernels", 2) as bar:
        now[0] += 5
        assert not bar.update()

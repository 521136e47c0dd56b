import functools
import subprocess
import sys
import threading

import pytest

from torch_npu_backend._base.threads import side_by_side


def fail_with(error):
    raise error


def test_jobs_run_at_once_and_their_results_keep_their_order():
    everyone = threading.Barrier(3, timeout=30)

    def meet(number):
        everyone.wait()
        return number

    ticks = []
    jobs = [functools.partial(meet, number) for number in range(6)]
    assert side_by_side(jobs, 3, lambda: ticks.append(1)) == list(range(6))
    assert len(ticks) == 6


def test_ctrl_c_starts_no_more_jobs():
    started = []
    with pytest.raises(KeyboardInterrupt):
        side_by_side([lambda: fail_with(KeyboardInterrupt()), lambda: started.append(1)], 1)
    assert not started


def test_ctrl_c_is_not_hidden_by_the_failures_that_it_causes():
    with pytest.raises(KeyboardInterrupt):
        side_by_side([lambda: fail_with(OSError()), lambda: fail_with(KeyboardInterrupt())])


def test_the_caller_does_everything_if_it_gets_no_thread(monkeypatch):
    monkeypatch.setattr(threading.Thread, "start", lambda _: fail_with(RuntimeError()))
    assert side_by_side([threading.get_ident] * 3) == [threading.get_ident()] * 3


def test_a_first_build_works_after_the_main_thread_has_ended():
    source = """
import threading, torch, torch_npu_backend as npu
f = lambda x: (x + 2).sort()[0] * 3
fast = torch.compile(f, backend="npu", options={"cpu_ops": "sort", "min_region_size": 0})
def serve():
    threading.main_thread().join()
    print(fast(torch.ones(2)).tolist(), [fallback.op for fallback in npu.report().fallbacks])
threading.Thread(target=serve).start()
"""
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert done.stdout.strip() == "[9.0, 9.0] ['aten.sort.default']", done.stderr

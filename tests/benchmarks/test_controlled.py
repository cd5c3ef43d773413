import itertools
import random
import time

import pytest

from benchmarks.checkpoint import write_checkpoint
from benchmarks.shapes import SHAPES
from benchmarks.speculation import controlled
from worker.options import Options


def test_an_engine_is_charged_its_own_steps_and_not_its_rivals_turns(tmp_path, monkeypatch):
    monkeypatch.setenv("ROOTSTOCK_HOME", str(tmp_path))
    write_checkpoint(tmp_path / "model", SHAPES["tiny"])
    options = Options(speculate="off", kv_memory=1 << 22, disk_cache=0, attention="portable")
    now, order = [0.0], []
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def taking(seconds):
        timed = controlled.Timed(tmp_path / "model", options)
        launch = timed.engine._runner.launch

        def slowly():
            now[0] += seconds
            order.append(seconds)
            launch()

        monkeypatch.setattr(timed.engine._runner, "launch", slowly)
        return timed

    windows = controlled.race([taking(0.05), taking(0.1)], 2, 100, random.Random(0))
    # A window may have one step more or less than its tokens, as steps overlap.
    assert [controlled.rate(window) for window in windows] == pytest.approx([40, 20], rel=0.02)
    assert len(list(itertools.groupby(order))) >= 10

import json
import subprocess
import sys
from pathlib import Path

FLAGS = ["--requests=200", "--clients=16", "--every=1.5", "--kills=3", "--seed=1"]


def test_a_short_chaos_run_has_no_fault():
    command = [sys.executable, "-m", "benchmarks.chaos", *FLAGS]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    figures = json.loads(result.stdout)
    assert figures["replies"] + figures["disconnects"] == 200
    assert min(figures["restarts"], figures["disconnects"], figures["loads"] - 5) > 0

import json
import signal
import subprocess
import sys

import psutil

from benchmarks.checkpoint import SHAPES, write_checkpoint


def test_bench_starts_a_gateway_of_its_own(tmp_path):
    write_checkpoint(tmp_path, SHAPES["tiny"])
    options = ["--workload=agents", "--max-context=512", "--json"]
    command = [sys.executable, "-m", "gateway", "bench", str(tmp_path), *options]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.stderr.splitlines() == [
        f"Starting a gateway for {tmp_path}",
        "[1/1] agents on rootstock",
    ]
    (row,) = json.loads(result.stdout)["rows"]
    assert (result.returncode, row["failures"], row["completion_tokens"]) == (0, 0, 2 * 3 * 8)
    assert row["cached_tokens"] > row["prompt_tokens"] / 2
    assert row["peak_memory_bytes"] > 0


def test_sigterm_stops_the_gateway_too_even_in_a_background_job(tmp_path):
    write_checkpoint(tmp_path, SHAPES["tiny"])
    with subprocess.Popen(
        [sys.executable, "-m", "gateway", "bench", str(tmp_path), "--max-tokens=1000"],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN),  # as a shell's & does
    ) as process:
        assert any(line.startswith("[1/2]") for line in process.stderr)
        (gateway,) = psutil.Process(process.pid).children()
        process.terminate()
        assert process.stderr.read().strip() == "Aborted!"
    assert not gateway.is_running()

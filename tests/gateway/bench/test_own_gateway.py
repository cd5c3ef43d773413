import json
import subprocess
import sys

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

import subprocess
import sys

SCRIPT = """
import sys
from protocol.imports import import_transformers_without_torch
import_transformers_without_torch()
import mlx_lm, transformers
assert not transformers.is_torch_available() and "torch" not in sys.modules
"""


def test_an_installed_torch_is_never_imported(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    (tmp_path / "torch-2.11.0.dist-info").mkdir()
    (tmp_path / "torch-2.11.0.dist-info" / "METADATA").write_text("Name: torch\nVersion: 2.11.0\n")
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr

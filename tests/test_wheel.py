"""The built wheel, installed outside the checkout, and run beside a user's own `worker.py`."""

import plistlib
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

from tests.support.gateway import Gateway, environment
from tests.support.models import SMOLLM

ROOT = Path(__file__).parent.parent


def install(folder):
    """Returns the `gateway` script. The dependencies are this environment's, for speed."""
    uv = ROOT / ".uv" / "bin" / "uv"
    # The wheel is built from the sdist, so this shows that both are whole.
    subprocess.run([uv, "build", "--quiet", "--out-dir", folder, ROOT], check=True)
    [wheel] = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        tops = {name.partition("/")[0] for name in archive.namelist() if ".dist-info/" not in name}
    assert tops == {"gateway", "protocol", "worker"}
    venv.create(folder / "venv", symlinks=True)
    python = folder / "venv" / "bin" / "python"
    subprocess.run([uv, "pip", "install", "-q", "--no-deps", "--python", python, wheel], check=True)
    # A folder named in a .pth file has its own .pth files ignored, the checkout's among them.
    [packages] = folder.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return python.with_name("gateway")


def test_it_serves_a_real_model_the_dashboard_and_a_plist(tmp_path, monkeypatch):
    script = install(tmp_path)
    (project := tmp_path / "project").mkdir()
    for name in ("worker", "gateway", "protocol"):
        (project / f"{name}.py").write_text("raise SystemExit('not Rootstock')")
    monkeypatch.chdir(project)
    monkeypatch.delenv("PYTHONPATH", raising=False)

    dry_run = [script, "service", "install", "--dry-run"]
    job = plistlib.loads(subprocess.check_output(dry_run, env=environment(tmp_path)))
    python = job["ProgramArguments"][0]
    assert python != sys.executable
    where = subprocess.check_output([python, "-Pc", "import worker; print(worker.__file__)"])
    assert where.startswith(bytes(tmp_path))

    with Gateway(f"small={SMOLLM}", program=[script]) as gateway:
        question = "The capital of France is"
        reply = gateway.openai.completions.create(
            model="small", prompt=question, temperature=0, max_tokens=2
        )
        assert "Paris" in reply.choices[0].text
        page = gateway.http.get("/", headers={"accept": "text/html"})
        assert page.headers["content-type"].startswith("text/html")
        assert "device gave no memory limit" not in gateway.log

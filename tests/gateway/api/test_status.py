import psutil


def test_models_are_listed_with_their_context(gateway):
    listed = {model.id: model.context_length for model in gateway.openai.models.list()}
    assert (listed["tiny"], listed["puppet"]) == (4096, 600)
    assert gateway.openai.models.retrieve("puppet").context_length == 600


def test_status_describes_each_worker(gateway):
    worker = gateway.wait_ready("tiny")
    assert psutil.Process(worker["pid"]).ppid() == gateway.process.pid
    assert worker["attention"] not in worker["passed_over"]
    assert worker["pages_total"] * worker["page_size"] >= worker["context"] == 4096
    assert 0 < worker["pool_bytes"] <= 64 * 1024**2
    assert {"running", "waiting", "pages_used", "pages_cached", "memory_bytes"} <= worker.keys()
    assert gateway.status()["endpoint"].endswith(f"/{gateway.port}.sock")


def test_a_wrong_route_or_method_says_what_is_right(gateway):
    missing, wrong = gateway.http.post("/chat/completions"), gateway.http.get("/v1/completions")
    assert (missing.status_code, wrong.status_code) == (404, 405)
    assert "/v1/chat/completions" in missing.json()["error"]["message"]
    assert "POST" in wrong.json()["error"]["message"]

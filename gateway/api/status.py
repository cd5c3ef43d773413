"""What is served, and how it is doing: `/v1/models`, `/health` and `/status`."""

from typing import Any

from msgspec.structs import asdict
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from gateway.fleet.model import Model
from gateway.fleet.router import Fleet
from protocol.frames import Load


async def health(http: Request) -> Response:
    return JSONResponse({"status": "ok"})


async def models(http: Request) -> Response:
    listed = [_listing(model) for model in _fleet(http).models.values()]
    return JSONResponse({"object": "list", "data": listed})


async def model(http: Request) -> Response:
    return JSONResponse(_listing(_fleet(http).find(http.path_params["name"])))


async def status(http: Request) -> Response:
    fleet = _fleet(http)
    workers = [_report(model) for model in fleet.models.values()]
    return JSONResponse({"endpoint": fleet.endpoint, "workers": workers})


def _fleet(http: Request) -> Fleet:
    fleet: Fleet = http.app.state.fleet
    return fleet


def _listing(model: Model) -> dict[str, Any]:
    return {
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "rootstock",
        "context_length": model.context,
        "max_model_len": model.context,  # vLLM's name, which some clients look for
    }


def _report(model: Model) -> dict[str, Any]:
    worker = model.worker
    ready = worker.ready if worker else None
    facts = ("attention", "passed_over", "context", "page_size", "pages_total")
    sizes = ("weight_bytes", "pool_bytes")
    return {
        "model": model.name,
        "pid": model.process.pid if model.process else worker and worker.hello.pid,
        "state": model.state,
        "error": model.failure,
        "revision": worker and worker.hello.revision,
        **{name: getattr(ready, name) if ready else None for name in (*facts, *sizes)},
        **asdict(worker.load if worker else Load()),
    }

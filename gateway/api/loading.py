"""`POST /v1/models/NAME/load` and `/unload`. Each answers when it is done."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from gateway.api.scope import fleet_of, trace_of
from gateway.api.status import report
from gateway.fleet.model import Model


async def load(http: Request) -> Response:
    fleet = fleet_of(http.scope)
    model = _named(http)
    await fleet.load(model)
    return JSONResponse(report(fleet, model))


async def unload(http: Request) -> Response:
    fleet = fleet_of(http.scope)
    model = _named(http)
    await fleet.unload(model)
    return JSONResponse(report(fleet, model))


def _named(http: Request) -> Model:
    model = fleet_of(http.scope).find(http.path_params["name"])
    trace_of(http.scope).model = model.name
    return model

"""`POST /v1/models/NAME/load` and `/unload`. Each answers when it is done."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from gateway.api.status import fleet_of, report


async def load(http: Request) -> Response:
    fleet = fleet_of(http)
    model = fleet.find(http.path_params["name"])
    await fleet.load(model)
    return JSONResponse(report(fleet, model))


async def unload(http: Request) -> Response:
    fleet = fleet_of(http)
    model = fleet.find(http.path_params["name"])
    await fleet.unload(model)
    return JSONResponse(report(fleet, model))

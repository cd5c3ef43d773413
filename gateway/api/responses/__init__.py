"""OpenAI's `POST /v1/responses`."""

from starlette.requests import Request
from starlette.responses import Response

from gateway.api.body import read
from gateway.api.reply import Reply
from gateway.api.responses.body import Body
from gateway.api.responses.render import ResponseRenderer


async def create(http: Request) -> Response:
    body = await read(http, Body)
    tools = body.toolbox()
    return Reply(body.request(tools), ResponseRenderer(body, tools), stream=bool(body.stream))

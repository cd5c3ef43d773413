"""Errors in the shape that their client reads: Anthropic's or OpenAI's."""

from collections.abc import Mapping
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import ExceptionHandler, Scope

from gateway.api.request_log import CLIENT_LEFT
from gateway.api.scope import trace_of
from gateway.errors import NoSuchRoute, RequestError, WrongMethod, quote

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {404: "not_found_error", 408: "timeout_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
# Below the dialects, a field goes by its name in chat completions.
_RESPONSES_PARAMS = {"messages": "input", "response_format": "text"}


def describe(error: RequestError) -> dict[str, Any]:
    usual = "invalid_request_error" if error.status < 500 else "server_error"
    kind = _TYPES.get(error.status, usual)
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }


def describe_for_responses(error: RequestError) -> dict[str, Any]:
    described = describe(error)
    described["error"]["param"] = _RESPONSES_PARAMS.get(error.param or "", error.param)
    return described


def describe_for_anthropic(error: RequestError) -> dict[str, Any]:
    usual = "invalid_request_error" if error.status < 500 else "api_error"
    kind = _ANTHROPIC_TYPES.get(error.status, usual)
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


def respond(error: RequestError, scope: Scope) -> Response:
    trace_of(scope).error = error.code
    anthropic = scope["path"].startswith("/v1/messages") or (
        "anthropic-version" in Headers(scope=scope)
    )
    openai = describe_for_responses if scope["path"] == "/v1/responses" else describe
    shape = describe_for_anthropic if anthropic else openai
    return JSONResponse(shape(error), error.status, _HEADERS.get(error.status))


def for_client(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    return RequestError(f"the gateway failed ({type(error).__name__}); its log has the details")


async def _failed(http: Request, error: Exception) -> Response:
    return respond(for_client(error), http.scope)


async def _left(http: Request, error: Exception) -> Response:
    return Response(status_code=CLIENT_LEFT)  # only the log reads it


async def _no_route(http: Request, error: Exception) -> Response:
    routes = ", ".join(route.path for route in http.app.routes if "{" not in route.path)
    missing = NoSuchRoute(f"there is no {quote(http.scope['path'])}; try one of {routes}")
    return respond(missing, http.scope)


async def _wrong_method(http: Request, error: Any) -> Response:
    allowed = error.headers["Allow"]
    wrong = WrongMethod(f"this route takes {allowed}, not {quote(http.method)}")
    response = respond(wrong, http.scope)
    response.headers["allow"] = allowed
    return response


HANDLERS: Mapping[Any, ExceptionHandler] = {
    404: _no_route,
    405: _wrong_method,
    ClientDisconnect: _left,
    RequestError: _failed,
    Exception: _failed,
}

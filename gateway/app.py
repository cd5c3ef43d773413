"""Every route, and the checks in front of them."""

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route

from gateway.api import chat, completions, errors, loading, messages, responses, status
from gateway.api.access import RequireKey, RequireOrigin
from gateway.api.body import CloseUnread, LimitBodies
from gateway.config import Settings
from gateway.fleet.router import Fleet


def build_app(fleet: Fleet, settings: Settings) -> Starlette:
    routes = [
        Route("/v1/chat/completions", chat.create, methods=["POST"]),
        Route("/v1/completions", completions.create, methods=["POST"]),
        Route("/v1/responses", responses.create, methods=["POST"]),
        Route("/v1/messages", messages.create, methods=["POST"]),
        Route("/v1/messages/count_tokens", messages.count, methods=["POST"]),
        Route("/v1/models", status.models),
        Route("/v1/models/{name:path}/load", loading.load, methods=["POST"]),
        Route("/v1/models/{name:path}/unload", loading.unload, methods=["POST"]),
        Route("/v1/models/{name:path}", status.model),
        Route("/health", status.health),
        Route("/", status.health),  # Claude Code probes with `HEAD /`
        Route("/status", status.status),
    ]
    middleware = [Middleware(CloseUnread), Middleware(RequireOrigin, settings)]
    if settings.allowed_origins:  # before the key, which a preflight doesn't carry
        middleware.append(
            Middleware(
                CORSMiddleware,
                allow_origins=settings.allowed_origins,
                allow_methods=["*"],
                allow_headers=["*"],
                allow_private_network=True,
            )
        )
    if settings.api_key:
        middleware.append(Middleware(RequireKey, settings.api_key))
    middleware.append(Middleware(LimitBodies))
    app = Starlette(routes=routes, middleware=middleware, exception_handlers=errors.HANDLERS)
    app.state.fleet = fleet
    return app

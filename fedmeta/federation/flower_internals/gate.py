"""A secret for Flower's ports on loopback, which every user of a machine can reach.

Flower asks for no credentials before it takes code to run, or hands a task to whoever claims it.
"""

import hmac
from collections.abc import Collection
from typing import Any

import httpx
from flwr.supercore.protobuf.client import ProtobufCall, ProtobufRequestContext
from flwr.supercore.runtime import RuntimeHttpClient
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

_HEADER = "x-fedmeta-secret"


class Gate:
    """Middleware that refuses a request without the secret, unless it is for an open route."""

    def __init__(self, app: ASGIApp, secret: str, open_routes: Collection[str]) -> None:
        self._app, self._secret, self._open_routes = app, secret.encode(), open_routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or self._admits(scope):
            await self._app(scope, receive, send)
        else:
            refusal = PlainTextResponse("This port serves only the kit's owner.\n", 403)
            await refusal(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        shown = dict(scope["headers"]).get(_HEADER.encode(), b"")
        return scope["path"] in self._open_routes or hmac.compare_digest(shown, self._secret)


def guard(module: Any, secret: str, open_routes: Collection[str] = ()) -> None:
    """Put a `Gate` before the web application that `module.create_app` builds."""
    create_app = module.create_app

    def create_guarded_app(*arguments: Any, **options: Any) -> Any:
        app = create_app(*arguments, **options)
        app.add_middleware(Gate, secret, open_routes)
        return app

    module.create_app = create_guarded_app


class ShowSecret:
    """An interceptor for Flower's clients, which adds the secret to each request."""

    def __init__(self, secret: str) -> None:
        self._secret = secret

    def intercept(self, context: ProtobufRequestContext, call_next: ProtobufCall) -> httpx.Response:
        context.request.headers[_HEADER] = self._secret
        return call_next(context)


def show_secret_to_runtime(secret: str) -> None:
    """Make the clients that Flower builds for an app in this process show the secret."""
    build = RuntimeHttpClient.__init__

    def build_with_secret(client: Any, url: str, *, interceptors: Any = (), **options: Any) -> None:
        build(client, url, interceptors=[*interceptors, ShowSecret(secret)], **options)

    RuntimeHttpClient.__init__ = build_with_secret  # type: ignore[method-assign,assignment]

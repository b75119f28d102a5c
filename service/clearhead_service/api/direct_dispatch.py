"""A shorter path to the routes whose whole request takes a few milliseconds.

FastAPI's routing and dependency resolution would double the server's own work on one.
Its routes still provide the OpenAPI schema.
"""

from collections.abc import Iterable
from typing import get_type_hints

from fastapi import Request
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from ..llm import AsyncLLM
from ..protocol.validation import parse_request
from .dependencies import CONTEXT_KEY
from .validation import JsonRoute, parse_json_body


class DirectDispatchMiddleware:
    """Runs inside `RequestMiddleware`. Each route is a POST, and its endpoint takes `body`, `llm` and `context`."""

    def __init__(self, app: ASGIApp, llm: AsyncLLM, routes: Iterable[BaseRoute]) -> None:
        self.app, self.llm = app, llm
        self.routes = {
            route.path: (route, get_type_hints(route.endpoint)["body"])
            for route in routes
            if isinstance(route, JsonRoute)
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or scope.get("root_path") or scope["path"] not in self.routes:
            await self.app(scope, receive, send)
            return
        route, request_class = self.routes[scope["path"]]
        scope["route"] = route  # for the log and the metrics
        body = parse_request(request_class, await parse_json_body(Request(scope, receive)))
        response = await route.endpoint(body=body, llm=self.llm, context=scope[CONTEXT_KEY])
        await response(scope, receive, send)

"""The ASGI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import FileResponse
from starlette.staticfiles import StaticFiles
from starlette.types import Lifespan

from ..llm import AsyncLLM
from ..settings import Settings
from .auth import AccessControl
from .direct_dispatch import DirectDispatchMiddleware
from .middleware import RequestMiddleware
from .routes import attention, encoders, generate, health, tokenize
from .routes.openai import completions, models
from .validation import install_error_handlers

EXPLORER_DIRECTORY = Path(__file__).parents[1] / "explorer"
EXPLORER_POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"


@asynccontextmanager
async def run_engine(app: FastAPI) -> AsyncIterator[None]:
    async with app.state.llm:
        yield


def create_app(settings: Settings, lifespan: Lifespan[FastAPI] = run_engine) -> FastAPI:
    """Load the model. Changes no process-wide setting: see `create_server_app`."""
    llm = AsyncLLM(settings)
    app = FastAPIOffline(
        title="Clearhead",
        summary="Text and attention from a small Transformer.",
        version=version("clearhead"),
        lifespan=lifespan,
        redirect_slashes=False,
        redoc_url=None,
        static_url="/swagger",
    )
    app.state.llm = llm
    for module in generate, attention, encoders, models, completions, tokenize, health:
        app.include_router(module.router)
    app.mount("/explorer", StaticFiles(directory=EXPLORER_DIRECTORY))

    @app.get("/", include_in_schema=False)
    async def get_explorer_page() -> FileResponse:
        return FileResponse(EXPLORER_DIRECTORY / "index.html", headers={"Content-Security-Policy": EXPLORER_POLICY})

    install_error_handlers(app)
    access = AccessControl(settings.api_key, settings.host, settings.allowed_host, settings.cors_origin)
    app.add_middleware(DirectDispatchMiddleware, llm=llm, routes=encoders.router.routes)
    app.add_middleware(RequestMiddleware, llm=llm, access=access)
    if settings.cors_origin:  # outermost: a preflight has no key, and a page must be able to read every error
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origin,
            allow_methods=["GET", "HEAD", "POST"],
            allow_headers=["*"],  # SDKs add headers of their own
            allow_private_network=True,
            expose_headers=["X-Request-Id", "Retry-After"],
        )
    return app

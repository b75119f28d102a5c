"""GET /health, /info and /metrics"""

from fastapi import APIRouter
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import PlainTextResponse, Response

from ...protocol.native_responses import ErrorResponse, HealthResponse, InfoResponse
from ..dependencies import InjectedLLM
from ..openapi import describe_responses
from ..serialization import create_json_response

router = APIRouter()


@router.head("/health", include_in_schema=False)
@router.get("/health", name="health", responses=describe_responses(HealthResponse))
async def check_health(llm: InjectedLLM) -> HealthResponse:
    """200 while the server can serve."""
    llm.check_health()
    return HealthResponse()


@router.get("/info", name="info", responses=describe_responses(InfoResponse))
async def get_info(llm: InjectedLLM) -> Response:
    """The model, its backend, and the limits."""
    return create_json_response(llm.get_info())


@router.get("/metrics", name="metrics", response_class=PlainTextResponse, responses={"4XX": {"model": ErrorResponse}})
async def get_metrics(llm: InjectedLLM) -> Response:
    """Prometheus metrics."""
    return Response(generate_latest(llm.metrics.registry), media_type=CONTENT_TYPE_LATEST)

"""POST /attention"""

from fastapi import APIRouter
from starlette.responses import Response

from ...protocol.native import AttentionRequest
from ...protocol.native_responses import AttentionResponse
from ..dependencies import InjectedContext, InjectedLLM
from ..openapi import describe_responses
from ..serialization import create_json_response, create_npz_response
from ..validation import JsonRoute

router = APIRouter(route_class=JsonRoute)


@router.post("/attention", responses=describe_responses(AttentionResponse, "application/octet-stream"))
async def attention(body: AttentionRequest, llm: InjectedLLM, context: InjectedContext) -> Response:
    """Per-head attention maps of a text, or a reduction of them."""
    response = await llm.attention(body, context)
    return create_npz_response(response) if body.format == "npz" else create_json_response(response)

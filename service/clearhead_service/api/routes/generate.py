"""POST /generate"""

from fastapi import APIRouter
from starlette.responses import Response

from ...protocol.native import GenerateRequest
from ...protocol.native_responses import GenerateResponse
from ..dependencies import InjectedContext, InjectedLLM
from ..openapi import describe_responses
from ..sender import EventStreamResponse
from ..serialization import create_json_response
from ..validation import JsonRoute

router = APIRouter(route_class=JsonRoute)


@router.post("/generate", responses=describe_responses(GenerateResponse, "text/event-stream"))
async def generate(body: GenerateRequest, llm: InjectedLLM, context: InjectedContext) -> Response:
    """Continue a prompt or a chat."""
    if body.stream:
        return EventStreamResponse(await llm.stream_generate(body, context))
    return create_json_response(await llm.generate(body, context))

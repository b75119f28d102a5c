"""Text to token IDs and back, in vLLM's formats, which lm-evaluation-harness expects."""

from fastapi import APIRouter
from starlette.responses import Response

from ...protocol.native import DetokenizeRequest, TokenizeRequest
from ...protocol.native_responses import DetokenizeResponse, TokenizeResponse, TokenizerInfoResponse
from ..dependencies import InjectedContext, InjectedLLM
from ..openapi import describe_responses
from ..serialization import create_json_response
from ..validation import JsonRoute

router = APIRouter(route_class=JsonRoute, tags=["Tokenizer"])


@router.post("/tokenize", responses=describe_responses(TokenizeResponse))
async def tokenize(body: TokenizeRequest, llm: InjectedLLM, context: InjectedContext) -> Response:
    """The token IDs of a prompt or a chat. They may exceed the context length."""
    return create_json_response(await llm.tokenize(body, context))


@router.post("/detokenize", responses=describe_responses(DetokenizeResponse))
async def detokenize(body: DetokenizeRequest, llm: InjectedLLM, context: InjectedContext) -> Response:
    """The text of token IDs, including special tokens."""
    return create_json_response(await llm.detokenize(body, context))


@router.get("/tokenizer_info", name="tokenizer_info", responses=describe_responses(TokenizerInfoResponse))
async def get_tokenizer_info(llm: InjectedLLM) -> Response:
    """The special tokens and the chat template."""
    return create_json_response(llm.get_tokenizer_info())

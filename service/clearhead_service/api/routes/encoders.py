"""Embeddings, reranking and classification."""

from fastapi import APIRouter
from starlette.responses import Response

from ...protocol.encoders import (
    ClassifyRequest,
    ClassifyResponse,
    EmbeddingRequest,
    EmbeddingResponse,
    RerankRequest,
    RerankResponse,
)
from ..dependencies import InjectedContext, InjectedLLM
from ..openapi import describe_responses
from ..serialization import create_json_response, dumps
from ..validation import JsonRoute

router = APIRouter(route_class=JsonRoute, tags=["Encoders"])


@router.post("/v1/embeddings", responses=describe_responses(EmbeddingResponse))
async def create_embeddings(body: EmbeddingRequest, llm: InjectedLLM, context: InjectedContext) -> Response:
    """One vector for each text, in OpenAI's format."""
    response = await llm.embed(body, context)
    if len(response["data"]) == 1:  # a query is not worth encoding in pieces
        return Response(dumps(response), media_type="application/json")
    return create_json_response(response)


@router.post("/rerank", responses=describe_responses(RerankResponse))
@router.post("/v2/rerank", responses=describe_responses(RerankResponse))
@router.post("/v1/rerank", responses=describe_responses(RerankResponse))
async def rerank(body: RerankRequest, llm: InjectedLLM, context: InjectedContext) -> Response:
    """Documents in order of their relevance to a query, in the format of Cohere and Jina."""
    return create_json_response(await llm.rerank(body, context))


@router.post("/classify", responses=describe_responses(ClassifyResponse))
async def classify(body: ClassifyRequest, llm: InjectedLLM, context: InjectedContext) -> Response:
    """The score of each label, for each text or pair of texts."""
    return create_json_response(await llm.classify(body, context))

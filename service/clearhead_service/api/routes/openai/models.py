"""GET /v1/models"""

import time
from typing import Annotated

from fastapi import APIRouter, Path
from fastapi.openapi.models import Example

from ....llm import AsyncLLM
from ....protocol.openai_responses import ModelCard, ModelList
from ....settings import DEFAULT_MODEL
from ...dependencies import InjectedLLM
from ...openapi import describe_responses

router = APIRouter(prefix="/v1", tags=["OpenAI"])

START_TIME = int(time.time())
EXAMPLES = {"default": Example(value=DEFAULT_MODEL)}


def create_model_card(llm: AsyncLLM) -> ModelCard:
    return ModelCard(id=llm.model_name, created=START_TIME, max_model_len=llm.limits.context)


@router.get("/models/", include_in_schema=False)
@router.get("/models", responses=describe_responses(ModelList))
async def list_models(llm: InjectedLLM) -> ModelList:
    """The one model that is served."""
    return ModelList(data=[create_model_card(llm)])


@router.get("/models/{model:path}", responses=describe_responses(ModelCard))
async def retrieve_model(model: Annotated[str, Path(openapi_examples=EXAMPLES)], llm: InjectedLLM) -> ModelCard:
    """The served model, by its name."""
    llm.check_model_name(model)
    return create_model_card(llm)

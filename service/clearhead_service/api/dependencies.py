"""What FastAPI injects into routes. The functions are coroutines, since it would run others on a thread."""

from typing import Annotated

from fastapi import Depends, Request

from ..llm import AsyncLLM
from ..processing.context import RequestContext

CONTEXT_KEY = "clearhead.context"  # in the ASGI scope


async def get_llm(request: Request) -> AsyncLLM:
    llm: AsyncLLM = request.app.state.llm
    return llm


async def get_context(request: Request) -> RequestContext:
    context: RequestContext = request.scope[CONTEXT_KEY]
    return context


InjectedLLM = Annotated[AsyncLLM, Depends(get_llm)]
InjectedContext = Annotated[RequestContext, Depends(get_context)]

"""Chat through LangChain or LiteLLM, and print the results as JSON. Runs in CLIENTS_VENV.

Usage: chat_libraries.py LIBRARY BASE_URL MODEL QUESTION FOLLOW_UP
"""

import json
import operator
import sys
from functools import partial, reduce
from typing import Literal

from pydantic import BaseModel

OPTIONS = {"api_key": "none", "temperature": 0, "max_tokens": 32, "max_retries": 0}
OVERLONG_CHAT = [{"role": "user", "content": "word " * 9000}]


class City(BaseModel):
    name: Literal["Paris", "Rome"]
    is_capital: bool


def get_error_classes(function):
    """Return the names of the classes of the exception that `function` raises."""
    try:
        function()
    except Exception as error:
        return [error_class.__name__ for error_class in type(error).__mro__]
    return []


def run_langchain(base_url, model, question, follow_up):
    from langchain_openai import ChatOpenAI

    llm = ChatOpenAI(base_url=base_url, model=model, **OPTIONS)
    unstreamed, streamed = llm.invoke([question]), reduce(operator.add, llm.stream([question]))
    return {
        "chat": unstreamed.text,
        "stream": streamed.text,
        "replays": [llm.invoke([question, message, follow_up]).text for message in (unstreamed, streamed)],
        "structured": llm.with_structured_output(City).invoke([question]).model_dump(),
        "overflow_errors": get_error_classes(lambda: llm.invoke(OVERLONG_CHAT)),
    }


def run_litellm(base_url, model, question, follow_up):
    import litellm

    complete = partial(litellm.completion, f"openai/{model}", api_base=base_url, **OPTIONS)
    unstreamed = complete([question]).choices[0].message
    streamed = litellm.stream_chunk_builder(list(complete([question], stream=True))).choices[0].message
    replayed_messages = unstreamed, streamed.model_dump()
    return {
        "chat": unstreamed.content,
        "stream": streamed.content,
        "replays": [complete([question, item, follow_up]).choices[0].message.content for item in replayed_messages],
        "structured": json.loads(complete([question], response_format=City).choices[0].message.content),
        "overflow_errors": get_error_classes(lambda: complete(OVERLONG_CHAT)),
    }


if __name__ == "__main__":
    library, base_url, model, *questions = sys.argv[1:]
    run_library = {"langchain": run_langchain, "litellm": run_litellm}[library]
    print(json.dumps(run_library(base_url, model, *({"role": "user", "content": text} for text in questions))))

import openai
import pytest
from api_helpers import API_KEYS, TINY_PROMPT
from server_process import SMOL, Server, post_json


@pytest.fixture
def generate(tiny_server):
    defaults = {"prompt": TINY_PROMPT, "max_tokens": 24, "ignore_eos": True}
    return lambda **body: post_json(tiny_server.client, "/generate", **defaults | body)


@pytest.fixture(scope="module")
def authenticated_server(tiny_server):
    with Server(tiny_server.model, "--threads", 1, "--api-key", API_KEYS[0], "--api-key", API_KEYS[1]) as server:
        yield server


@pytest.fixture(scope="module")
def smol_client(serve):
    return serve(SMOL, "--dtype", "float32")


@pytest.fixture(scope="module")
def openai_options(smol_client):
    return {"base_url": str(smol_client.base_url.join("/v1")), "api_key": "none", "max_retries": 0}


@pytest.fixture(scope="module")
def openai_client(openai_options):
    with openai.OpenAI(**openai_options) as client:
        yield client

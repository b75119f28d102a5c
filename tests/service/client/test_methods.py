"""The methods of Client, AsyncClient and LLM, against the raw HTTP responses of a tiny model."""

import asyncio
import dataclasses
import gc
import json
import re
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
from client_support import create_blocking_async_client
from pydantic import BaseModel
from server_process import REPOSITORY_ROOT, post_json

import clearhead
from clearhead import ClearheadError, Client, ClosedError, ContextLengthError, RequestError
from clearhead_model.backends.registry import BackendConfig
from clearhead_service.client import params

PROMPT = "The name is bound to the object. The name is"
MESSAGES = [{"role": "user", "content": "Bind the name."}]
LONG_REQUEST = {"prompt": "The", "max_tokens": 2000, "ignore_eos": True}


def create_llm(model, **settings):
    return clearhead.LLM(model, threads=1, **settings)


@pytest.fixture(scope="module")
def client(tiny_server):
    with Client(tiny_server.url) as client:
        yield client


@pytest.fixture(scope="module")
def llm(tiny_server):
    with create_llm(tiny_server.model) as llm:
        yield llm


@pytest.fixture(scope="module")
def async_client(tiny_server):
    with ExitStack() as stack, create_blocking_async_client(stack, tiny_server.url) as async_client:
        yield async_client


@pytest.fixture(params=["client", "async_client", "llm"])
def api(request, tiny_server):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["client", "llm"])
def create_api(request, tiny_server):
    """Create a new blocking instance, for tests that close it."""
    return lambda: create_llm(tiny_server.model) if request.param == "llm" else Client(tiny_server.url)


def assert_matches_response(result, response):
    """Every field of the JSON `response` must be an equal attribute of `result`."""
    for name, expected in response.items():
        actual = getattr(result, name)
        if name in ("weights", "indices"):
            assert actual.dtype == {"weights": np.float32, "indices": np.int32}[name]
            assert actual.ndim == 3
            assert actual.tolist() == np.array(expected, actual.dtype).tolist()
        elif name == "attention":
            assert_matches_response(actual, expected)
        elif name == "usage":  # cached_tokens depends on earlier requests
            assert dataclasses.asdict(actual) | {"cached_tokens": 0} == expected | {"cached_tokens": 0}
        else:
            assert json.loads(json.dumps(actual, default=dataclasses.asdict)) == expected, name


@pytest.mark.parametrize(
    ("params_class", "schema_name", "other_keywords"),
    [
        (params.GenerateParams, "GenerateRequest", {"stream"}),
        (params.AttentionParams, "AttentionRequest", set()),
        (params.EmbedParams, "EmbeddingRequest", {"input"}),
        (params.RerankParams, "RerankRequest", {"query", "documents"}),
        (params.ClassifyParams, "ClassifyRequest", {"input"}),
        (params.TokenizeParams, "TokenizeRequest", set()),
        (params.DetokenizeParams, "DetokenizeRequest", set()),
        (params.AttentionOptions, "AttentionOptions", set()),
        (params.Span, "Span", set()),
        (params.Message, "InputMessage", set()),
    ],
)
def test_keywords_equal_the_fields_of_the_request_model(tiny_server, params_class, schema_name, other_keywords):
    schema = tiny_server.client.get("/openapi.json").json()["components"]["schemas"][schema_name]
    assert params_class.__required_keys__ | params_class.__optional_keys__ | other_keywords == set(schema["properties"])


REQUESTS = [
    ("generate", {"prompt": PROMPT, "max_tokens": 6}),
    ("generate", {"messages": MESSAGES, "max_tokens": 6, "logprobs": 2, "temperature": 1, "seed": 3}),
    ("generate", {"prompt": PROMPT, "max_tokens": 4, "attention": {"heads": ["1.*"]}}),
    ("generate", {"prompt": PROMPT, "max_tokens": 4, "attention": {"top_cols": 2}}),
    ("generate", {"prompt": PROMPT, "max_tokens": 0, "attention": {}}),
    ("attention", {"prompt": PROMPT}),
    ("attention", {"prompt": PROMPT, "format": "json", "heads": ["0.1"]}),
    ("attention", {"messages": MESSAGES, "output": "é 名前", "rows": "output", "top_cols": 3, "logprobs": 1}),
    ("attention", {"prompt": PROMPT, "stats": True}),
    ("attention", {"prompt": PROMPT, "heads": [], "logprobs": 0}),
    ("tokenize", {"prompt": PROMPT}),
    ("tokenize", {"messages": MESSAGES}),
    ("detokenize", {"tokens": [1, 300, 301]}),
]


@pytest.mark.parametrize(("route", "fields"), REQUESTS)
def test_result_matches_the_json_response(api, tiny_server, route, fields):
    assert_matches_response(getattr(api, route)(**fields), post_json(tiny_server.client, f"/{route}", **fields))


@pytest.mark.parametrize(("route", "fields"), REQUESTS)
def test_llm_result_equals_client_result(llm, client, route, fields):
    results = [getattr(api, route)(**fields) for api in (llm, client)]
    if hasattr(results[0], "usage"):  # cached_tokens depends on earlier requests
        results = [dataclasses.replace(result, usage=None) for result in results]
    assert results[0] == results[1]


@pytest.mark.parametrize("route", ["info", "tokenizer_info", "health"])
def test_get_route_matches_the_json_response(api, tiny_server, route):
    response = tiny_server.client.get(f"/{route}").json()
    result = getattr(api, route)()
    assert set(dataclasses.asdict(result).get("limits", ())) == set(response.pop("limits", ()))
    assert_matches_response(result, response)


def test_large_weights_are_aligned_and_writable(api):
    weights = api.attention(prompt=range(3, 303)).weights
    assert weights.shape == (8, 300, 300)
    assert weights.flags.aligned
    assert weights.flags.writeable
    np.testing.assert_allclose(weights.sum(-1), 1, atol=1e-5)


def test_numpy_values_tuples_and_ranges_are_accepted(api):
    expected = api.attention(prompt=[5, 6, 7, 8], heads=["0.1", "1.2"], rows=[1, 2], combine_heads=[0.5, 2.0], window=3)
    result = api.attention(
        prompt=np.arange(5, 9),
        heads=np.array(["0.1", "1.2"]),
        rows=range(1, 3),
        combine_heads=(np.float32(0.5), np.float64(2)),
        window=np.int64(3),
        spans={np.str_("start"): {"tokens": (0, np.int32(2))}},
        output=None,
    )
    assert np.array_equal(result.weights, expected.weights)
    assert result.spans["start"] == (0, 2)


@pytest.mark.parametrize("token_id", [77, np.int64(77), "77"])
def test_logit_bias_accepts_integer_keys(api, token_id):
    assert api.generate(prompt=PROMPT, max_tokens=2, logit_bias={token_id: 100}).token_ids == [77, 77]


def test_json_schema_accepts_a_pydantic_class(api):
    class Choice(BaseModel, extra="forbid"):
        colour: Literal["red", "blue"]

    Choice.model_validate_json(api.generate(prompt=PROMPT, json_schema=Choice).text)


@pytest.mark.parametrize(
    ("fields", "param", "code"),
    [
        ({"top_p": 2}, "top_p", "invalid_value"),
        ({"temperature": float("nan")}, "temperature", "invalid_value"),
        ({"max_token": 2}, "max_token", "unknown_parameter"),
        ({"prompt": "\ud800"}, "prompt", "invalid_value"),
        ({"prompt": b"bytes"}, "prompt", "invalid_value"),
        ({"attention": {"heads": [object()]}}, "attention.heads.0", "invalid_value"),
        ({"ablate": ["9.0"]}, "ablate", None),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_invalid_request_raises_with_param_and_code(api, fields, param, code, stream):
    with pytest.raises(RequestError) as raised:
        api.generate(**{"prompt": PROMPT} | fields, stream=stream)
    assert (raised.value.status, raised.value.param, raised.value.code) == (400, param, code)


def test_error_has_the_class_and_message_of_the_server(api, tiny_server):
    fields = {"prompt": PROMPT, "max_tokens": 5000}
    with pytest.raises(ContextLengthError) as raised:
        api.generate(**fields)
    assert raised.value.body == tiny_server.client.post("/generate", json=fields).json()


def test_stream_events_concatenate_to_the_result(api):
    fields = {"prompt": PROMPT, "max_tokens": 12, "ignore_eos": True, "attention": {"group_cols": ["prompt"]}}
    expected = api.generate(**fields)
    with api.generate(**fields, stream=True) as stream:
        events = list(stream)
        assert list(stream) == []
    assert "".join(event.text for event in events) == expected.text
    assert [token_id for event in events for token_id in event.token_ids] == expected.token_ids
    assert np.array_equal(np.hstack([event.attention.weights for event in events]), expected.attention.weights)
    assert [event.finish_reason for event in events] == [None] * (len(events) - 1) + ["length"]
    assert events[-1].usage.completion_tokens == 12


def test_closed_stream_yields_no_more_events(api):
    with api.generate(**LONG_REQUEST, stream=True) as stream:
        next(iter(stream))
    assert list(stream) == []
    assert api.generate(prompt=PROMPT, max_tokens=1).usage.completion_tokens == 1


def test_many_returns_results_in_request_order(api):
    requests = [{"prompt": PROMPT, "max_tokens": count} for count in (9, 1, 5)] + [PROMPT]
    results = api.generate_many(requests, max_tokens=3, ignore_eos=True, concurrency=2)
    assert [len(result.token_ids) for result in results] == [9, 1, 5, 3]
    results = api.attention_many(({"prompt": range(3, 3 + count)} for count in (7, 2)), heads=["0.0"])
    assert [result.weights.shape for result in results] == [(1, 7, 7), (1, 2, 2)]
    assert api.generate_many([]) == []


def test_many_raises_the_first_failure_with_its_index(api):
    with pytest.raises(RequestError, match=r"requests\[1\]"):
        api.generate_many([LONG_REQUEST, {"prompt": PROMPT, "top_p": 2}])


@pytest.mark.parametrize(
    ("requests", "options", "param"),
    [(PROMPT, {}, "requests"), ([PROMPT], {"concurrency": 0}, "concurrency"), ([PROMPT], {"stream": True}, "stream")],
)
def test_many_rejects_invalid_arguments(api, requests, options, param):
    with pytest.raises(RequestError) as raised:
        api.generate_many(requests, **options)
    assert raised.value.param == param


def test_blocking_calls_work_in_event_loops_threads_and_generators(create_api):
    async def generate_in_loop():
        with create_api() as api, ThreadPoolExecutor(4) as pool:
            results = api.generate_many(({"prompt": api.tokenize(prompt=PROMPT).tokens} for _ in "ab"), max_tokens=3)
            return results + list(pool.map(lambda _: api.generate(prompt=PROMPT, max_tokens=3), range(4)))

    assert len({result.text for result in asyncio.run(generate_in_loop())}) == 1


def test_close_is_idempotent_and_fails_later_calls(create_api):
    api = create_api()
    stream = api.generate(**LONG_REQUEST, stream=True)
    api.close()
    api.close()
    with pytest.raises(ClosedError):
        api.info()
    with pytest.raises(ClosedError):
        next(stream)
    stream.close()


def test_garbage_collection_stops_the_thread_after_the_last_stream(create_api):
    api = create_api()
    thread, reference = api._loop_thread._thread, weakref.ref(api)
    stream = api.generate(prompt=PROMPT, max_tokens=3, stream=True)
    del api
    assert list(stream)[-1].finish_reason
    del stream
    gc.collect()
    thread.join(10)
    assert reference() is None
    assert not thread.is_alive()


@pytest.mark.parametrize(
    ("settings", "message"), [({"dtype": "float8"}, "dtype"), ({"port": 1}, "port is not a setting")]
)
def test_llm_rejects_invalid_settings(tiny_server, settings, message):
    with pytest.raises(ClearheadError, match=message):
        create_llm(tiny_server.model, **settings)


def test_llm_raises_for_an_invalid_checkpoint(tmp_path):
    thread_count = threading.active_count()
    with pytest.raises(ClearheadError):
        create_llm(tmp_path)
    assert threading.active_count() <= thread_count


def test_closing_llm_frees_the_model_and_a_failed_stream(tiny_server, monkeypatch):
    runners, load_model = [], BackendConfig.load_model

    def load_and_record_model(*arguments):
        runners.append(weakref.ref(runner := load_model(*arguments)))
        return runner

    monkeypatch.setattr(BackendConfig, "load_model", load_and_record_model)
    with clearhead.LLM(tiny_server.model, threads=1) as llm, pytest.raises(RequestError):
        llm.generate(prompt="The", max_tokens=10**6, stream=True)
    assert [runner() for runner in runners] == [None]
    llm = weakref.ref(llm)
    gc.collect()
    assert llm() is None


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_llm_preserves_process_settings_and_closes_at_exit(tiny_server, kernels):
    program = """
import gc, logging, os, signal, sys, torch
from clearhead import LLM
def get_settings():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    torch_settings = torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()
    gc_settings, log_level = (gc.isenabled(), gc.get_freeze_count()), logging.getLogger("transformers").level
    return dict(os.environ), sys.getswitchinterval(), gc_settings, log_level, handlers, torch_settings
del os.environ["LRU_CACHE_CAPACITY"]
expected = get_settings()
llm = LLM(sys.argv[1], threads=1, kernels=sys.argv[2])
stream = llm.generate(prompt="The", max_tokens=2000, ignore_eos=True, stream=True)
next(stream)
assert get_settings() == expected
sys.exit(7)
"""
    command = [sys.executable, "-c", program, tiny_server.model, kernels]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert process.returncode == 7, process.stderr
    assert "Traceback" not in process.stderr


def test_client_imports_no_torch_and_exits_cleanly_with_an_open_stream(tiny_server):
    program = """
import sys
from clearhead import AsyncClient, Client
stream = Client(sys.argv[1]).generate(prompt="The", max_tokens=2000, ignore_eos=True, stream=True)
next(stream)
print(sorted({"torch", "transformers", "fastapi"} & set(sys.modules)))
"""
    command = [sys.executable, "-W", "error", "-c", program, f"localhost:{tiny_server.port}"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (process.returncode, process.stdout, process.stderr) == (0, "[]\n", "")


@pytest.mark.parametrize("uses_llm", [False, True], ids=["http", "llm"])
def test_documented_examples_run(tiny_server, uses_llm):
    page = Path(REPOSITORY_ROOT, "docs/python.md").read_text(encoding="utf-8")
    blocks = [block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if ("LLM(" in block) == uses_llm]
    program = "\n".join(blocks).replace("http://127.0.0.1:8000", tiny_server.url)
    exec(program.replace('"openai-community/gpt2"', repr(tiny_server.model)), {})

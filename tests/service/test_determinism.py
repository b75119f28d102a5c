"""With the CPU kernels, a response is bit-identical regardless of batching, preemption and prefix caching."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from raw_http import read_metric
from server_process import PROSE, SMOL, Server, post_json

REQUEST_COUNT = 17

pytestmark = pytest.mark.bit_exact


def build_mixed_requests():
    """Yield greedy and seeded requests of several lengths, some with a shared prefix, interventions or maps."""
    for index in range(REQUEST_COUNT):
        start = 0 if index % 3 == 0 else 500 * index
        length = 60 + 64 * (index % 4)  # each needs another page soon after it starts
        body = {"prompt": [200 + byte for byte in PROSE[start : start + length].encode()], "logprobs": 2}
        if index % 8 == 7:
            yield "/attention", body | {"heads": ["3.*"], "group_rows": 5, "group_cols": "word"}
            continue
        body |= {"max_tokens": 24 if index in (2, 5) else 12, "ignore_eos": True}
        body |= {"temperature": 0.9, "top_p": 0.95, "seed": index, "repetition_penalty": 1.1} if index % 2 else {}
        extra_fields = {5: {"attention": {"heads": ["9.2"]}}, 6: {"ablate": ["2.*"]}, 9: {"window": 40}}
        yield "/generate", body | extra_fields.get(index, {})


def post_request(client, request):
    """Return the response without its `usage`, and its cached token count."""
    route, body = request
    response = post_json(client, route, **body)
    return response, response.pop("usage")["cached_tokens"]


def post_concurrently(client):
    with ThreadPoolExecutor(REQUEST_COUNT) as pool:
        return [
            response for response, _ in pool.map(lambda request: post_request(client, request), build_mixed_requests())
        ]


@pytest.fixture(scope="module")
def sequential_responses(serve):
    if serve(SMOL).get("/info").json()["kernels"] == "torch":
        pytest.skip("only the CPU kernels are batch-invariant")
    return [post_request(serve(SMOL), request)[0] for request in build_mixed_requests()]


def test_batched_responses_equal_sequential_responses(serve, sequential_responses):
    cached_token_count = read_metric(serve(SMOL), "cached_tokens_total")
    assert post_concurrently(serve(SMOL)) == sequential_responses
    assert read_metric(serve(SMOL), "cached_tokens_total") > cached_token_count


@pytest.mark.slow
def test_preempted_responses_equal_sequential_responses(sequential_responses):
    with Server(SMOL, "--memory", "140MiB") as server:
        assert post_concurrently(server.client) == sequential_responses
        assert read_metric(server.client, "preemptions_total") > 0


def test_fully_cached_prompt_gives_identical_tokens_logprobs_and_maps(tiny_server):
    prompt = [211] * 64 + [212] * 64
    for route, body, expected_cached_count in [
        ("/generate", {"max_tokens": 3, "logprobs": 2, "attention": {}}, 64),
        ("/attention", {"rows": "last", "window": 100}, 64),
        ("/attention", {"logprobs": 2, "window": 90}, 0),
    ]:
        (first, first_cached_count), (second, second_cached_count) = (
            post_request(tiny_server.client, (route, body | {"prompt": prompt})) for _ in range(2)
        )
        assert (first, first_cached_count, second_cached_count) == (second, 0, expected_cached_count)

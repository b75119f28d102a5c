"""The load tests' commands at tiny sizes against a real server, and the checks that validate their measurements."""

import asyncio
import json
import random
from collections import Counter
from dataclasses import replace

import httpx
import numpy as np
import pytest
from loadtests.__main__ import app
from loadtests.client import Api, Endpoint, check_usage
from loadtests.commands.isolation import repeat_request
from loadtests.commands.latency import sample_arrivals
from loadtests.commands.soak import check_health, check_memory
from loadtests.commands.sparse import count_visible, create_cases, create_request_fields
from loadtests.encoder_targets import run_on_clearhead
from loadtests.encoder_tasks import ENCODER_WORKLOADS
from loadtests.errors import HttpStatusError, LoadTestError
from loadtests.prose import PromptSampler
from loadtests.roofline import Roofline
from loadtests.servers import CpuAllocation
from loadtests.workloads import STANDARD_WORKLOADS, Workload, parse_workload
from loadtests.worst_cases import WorstCase
from server_process import SMOL, post_json
from tiny_models import create_tiny_checkpoint
from typer.testing import CliRunner

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def prompt_sampler():
    return PromptSampler(SMOL)


@pytest.fixture
def url(serve):
    return str(serve(SMOL).base_url)


def run_command(*arguments):
    result = CliRunner().invoke(app, list(arguments), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    lines = [line.strip() for line in result.stdout.splitlines()]
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines if line.startswith("| ")]


@pytest.mark.parametrize("api", [Api.GENERATE, Api.COMPLETIONS])
def test_every_request_is_timed(url, prompt_sampler, api):
    workload = Workload("tiny", client_count=2, request_count=3, prompt_length=9, output_length=5)
    result = Endpoint(url, api).run_workload(workload, prompt_sampler.sample_prompts(workload))
    assert [len(timing.arrival_times) for timing in result.timings] == [5, 5, 5]
    elapsed_seconds = max(timing.arrival_times[-1] for timing in result.timings) - min(
        timing.send_time for timing in result.timings
    )
    assert 0 < result.tokens_per_second < 15 / elapsed_seconds
    assert all(0 < seconds < result.seconds for seconds in result.first_token_seconds)


def test_error_response_fails_the_run(url, prompt_sampler):
    workload = Workload("tiny", 1, 1, 4, 2, extra_fields={"colour": "red"})
    with pytest.raises(HttpStatusError, match=r"400.*colour"):
        Endpoint(url).run_workload(workload, prompt_sampler.sample_prompts(workload))


def test_concurrent_batches_return_outputs_in_order(serve, url):
    workload = replace(ENCODER_WORKLOADS["translate-16"], output_length=2)
    batches = [["One, two,", "Red, green, blue,"], ["Monday,", "a b c"]]
    run = run_on_clearhead(url, workload, batches)
    expected = [post_json(serve(SMOL), "/generate", prompt=text, max_tokens=2) for batch in batches for text in batch]
    assert run.outputs == [response["token_ids"] for response in expected]
    assert run.input_token_count == sum(response["usage"]["prompt_tokens"] for response in expected)
    with pytest.raises(HttpStatusError, match=r"400.*context"):
        run_on_clearhead(url, replace(workload, output_length=10_000), batches)


def test_sparse_cases_count_the_keys_that_the_server_reads(serve, prompt_sampler):
    prompt = prompt_sampler.sample_prompt(150)
    for case in create_cases(band_length=64).values():
        response = post_json(serve(SMOL), "/attention", prompt=prompt, heads=["0.0"], **create_request_fields(case))
        assert count_visible(case, len(prompt))[0] == np.count_nonzero(response["weights"])


@pytest.mark.exhaustive
def test_sparse_prints_the_logprob_lost():
    _, dense, window = run_command("sparse", "--only", "window", "--prompt", "256", "--band", "64")
    assert dense[:3] + dense[-1:] == ["dense", "100%", "100%", "0.000"]
    assert float(window[-1]) > 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["query", "rerank", "translate"])
def test_encoders_measures_each_route(name):
    _, (workload_name, _, rate) = run_command("encoders", "-w", name, "--rounds", "1", "--batches", "1")
    assert (workload_name, float(rate) > 0) == (name, True)


def test_run_prints_a_row_for_each_workload(url):
    header, *rows = run_command("run", url, "-w", "1x1x4x3", "-w", "2x2x8x3", "--extra", '{"logprobs": 1}')
    assert header[:2] == ["workload", "tokens/s"]
    assert [row[0] for row in rows] == ["1x1x4x3", "2x2x8x3"]


def test_run_sends_the_first_api_key(serve, tmp_path, monkeypatch):
    model = create_tiny_checkpoint(tmp_path)
    url = str(serve(model, "--api-key", "first").base_url)
    monkeypatch.setenv("CLEARHEAD_API_KEY", "first,second")
    assert run_command("run", url, "-w", "1x1x4x3", "--model", model)[1][0] == "1x1x4x3"


def test_compare_starts_a_server_and_scores_it():
    _, speed, _, error = run_command("compare", "-w", "1x1x4x3", "--rounds", "1", "--accuracy-tokens", "32")
    assert speed[:2] == ["1x1x4x3", "Clearhead"]
    assert float(error[1]) < 0.02


@pytest.mark.parametrize(
    "last_event", [{"usage": {"prompt_tokens": 4, "completion_tokens": 7}}, {"error": "engine died"}]
)
def test_incomplete_stream_fails_the_run(last_event):
    with pytest.raises(LoadTestError, match=r"expected 4 \+ 8 tokens"):
        check_usage(b"data: %s\n\ndata: [DONE]\n\n" % json.dumps(last_event).encode(), prompt_length=4, output_length=8)


@pytest.mark.parametrize("name", ["idle", "1x2x3", "0x1x1x1"])
def test_unknown_workload_error_includes_the_name(name):
    with pytest.raises(LoadTestError, match=name):
        parse_workload(name)


def test_prompts_have_the_exact_length_and_never_repeat(prompt_sampler):
    prompts = [
        *prompt_sampler.sample_prompts(STANDARD_WORKLOADS["busy"]),
        *PromptSampler(SMOL).sample_prompts(STANDARD_WORKLOADS["busy"]),
    ]
    assert {len(prompt) for prompt in prompts} == {128}
    assert len({tuple(prompt[:16]) for prompt in prompts}) == 64


def test_open_loop_arrivals_match_the_rate(prompt_sampler):
    arrivals = sample_arrivals(prompt_sampler, rate=5, seconds=20, rng=random.Random(0))
    assert len(arrivals) == 100
    assert sum(arrival.fields["attention"] is not None for arrival in arrivals) == 20


def test_single_stream_roofline_is_memory_bound():
    roofline = Roofline(SMOL, "auto", thread_count=1)
    roofline.bandwidth, roofline.peak_ops = 95e9, 1140e9
    assert roofline.weight_bytes == pytest.approx(1.5 * 134.5e6, rel=0.001)
    prefill_seconds, decode_seconds = 32 * 2 * 106e6 / 1140e9, 127 * 201.8e6 / 95e9  # compute-bound, memory-bound
    assert roofline.compute_max_rate(STANDARD_WORKLOADS["single"]) == pytest.approx(
        128 / (prefill_seconds + decode_seconds), rel=0.002
    )


def test_default_thread_count_respects_cpu_affinity(monkeypatch):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 16)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0}, raising=False)
    assert (CpuAllocation().thread_count, CpuAllocation(3).thread_count) == (1, 3)


@pytest.mark.parametrize(("headers", "expected_seconds"), [({"Retry-After": "3"}, 3), ({}, 1)])
def test_isolation_client_waits_for_retry_after(monkeypatch, headers, expected_seconds):
    async def interrupt_sleep(seconds):
        if seconds:
            raise InterruptedError(seconds)

    monkeypatch.setattr(asyncio, "sleep", interrupt_sleep)
    transport = httpx.MockTransport(lambda _: httpx.Response(429, headers=headers, stream=httpx.ByteStream(b"{}")))
    http, statuses = httpx.AsyncClient(base_url="http://127.0.0.1", transport=transport), Counter()
    with pytest.raises(InterruptedError) as error:
        asyncio.run(repeat_request(http, WorstCase(1, "/generate", dict), b"{}", 0, statuses))
    assert (error.value.args, statuses) == ((expected_seconds,), {429: 1})


def test_soak_checks_detect_memory_growth_and_health_failures():
    warm_up_samples = [400.0 + 4 * second for second in range(25)]
    assert check_memory(warm_up_samples + [500.0] * 75).passed
    assert not check_memory(warm_up_samples + [500.0 + second for second in range(75)]).passed
    assert check_health([(0.01, True)] * 100).passed
    assert not check_health([(0.01, True)] * 95 + [(0.2, True)] * 5).passed
    assert not check_health([(0.01, True)] * 99 + [(0.01, False)]).passed

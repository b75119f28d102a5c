"""lm-eval, guidellm, LangChain and LiteLLM against a real server. `make test-clients` installs them in CLIENTS_VENV."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from server_process import SMOL, post_json

TASK_DIRECTORY = Path(__file__).parent / "tasks"
MULTIPLE_CHOICE_TASK = "sentences_multiple_choice"
PERPLEXITY_TASK = "sentences_perplexity"
GENERATION_TASK = "sentences_generation"
CLIENTS_BIN_DIRECTORY = Path(os.environ.get("CLIENTS_VENV", ".venv-clients")).absolute() / "bin"
OFFLINE_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LANGSMITH_TRACING": "false",
}


@pytest.fixture(scope="module")
def http(serve):
    return serve(SMOL, "--dtype", "float32")


@pytest.fixture(scope="module")
def url(http):
    return str(http.base_url).rstrip("/")


def run_program(program, *arguments, directory, cwd):
    environment = os.environ | OFFLINE_ENVIRONMENT | {"HF_DATASETS_CACHE": str(directory / "datasets")}
    process = subprocess.run(
        [CLIENTS_BIN_DIRECTORY / program, *map(str, arguments)],
        cwd=cwd,
        env=environment,
        capture_output=True,
        timeout=600,
    )
    assert process.returncode == 0, (process.stdout + process.stderr).decode()[-4000:]
    return process.stdout


def run_lm_eval(directory, backend, arguments, *flags):
    """Return the metrics and the model's responses, both keyed by task."""
    run_program(
        *("lm-eval", "run", "--model", backend, "--model_args", f"{arguments},max_length=8192", *flags),
        *("--include_path", TASK_DIRECTORY, "--tasks", f"{MULTIPLE_CHOICE_TASK},{PERPLEXITY_TASK},{GENERATION_TASK}"),
        *("--log_samples", "--output_path", directory),
        directory=directory,
        cwd=TASK_DIRECTORY,
    )
    (report,) = directory.rglob("results_*.json")
    metrics, responses = {}, {}
    for task, results in json.loads(report.read_text())["results"].items():
        metrics |= {(task, name): value for name, value in results.items() if name.endswith(",none")}
        (log,) = directory.rglob(f"samples_{task}_*.jsonl")
        samples = sorted(map(json.loads, log.read_text().splitlines()), key=lambda sample: sample["doc_id"])
        responses[task] = [response for sample in samples for response in sample["filtered_resps"]]
    return metrics, responses


@pytest.fixture(scope="module")
def hf_results(url, tmp_path_factory):
    """Depends on `url`, because the server downloads the model at startup."""
    return run_lm_eval(tmp_path_factory.mktemp("hf"), "hf", f"pretrained={SMOL},dtype=float32", "--device", "cpu")


@pytest.mark.parametrize(
    "tokenizer_arguments", ["tokenizer_backend=remote", "tokenizer_backend=huggingface,num_concurrent=4"]
)
def test_lm_eval_scores_equal_those_of_its_hf_backend(url, hf_results, tmp_path, tokenizer_arguments):
    expected_metrics, expected = hf_results
    arguments = f"model={SMOL},base_url={url}/v1/completions,max_retries=1,{tokenizer_arguments}"
    metrics, responses = run_lm_eval(tmp_path, "local-completions", arguments, "--batch_size", 8)
    assert len(expected[MULTIPLE_CHOICE_TASK]) == 30
    assert metrics == pytest.approx(expected_metrics, abs=1e-4)
    assert responses[GENERATION_TASK] == expected[GENERATION_TASK]
    assert list(map(float, responses[PERPLEXITY_TASK])) == pytest.approx(
        list(map(float, expected[PERPLEXITY_TASK])), abs=1e-3
    )
    for (logprob, greedy), (expected_logprob, expected_greedy) in zip(
        responses[MULTIPLE_CHOICE_TASK], expected[MULTIPLE_CHOICE_TASK], strict=True
    ):
        assert (float(logprob), greedy) == (pytest.approx(float(expected_logprob), abs=1e-3), expected_greedy)


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
def test_guidellm_has_no_failed_request(url, tmp_path, route):
    run_program(
        *("guidellm", "run", "--backend", f"kind=openai_http,target={url},request_format={route}"),
        *("--profile", "kind=concurrent,streams=4", "--data", "kind=synthetic_text,prompt_tokens=32,output_tokens=16"),
        *("--constraint", "kind=max_requests,count=12", "--constraint", "kind=max_duration,seconds=120"),
        *("--output", "kind=json,path=report.json", "--disable-progress"),
        directory=tmp_path,
        cwd=tmp_path,
    )
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    request_counts = benchmark["scheduler_metrics"]["requests_made"]
    assert (request_counts["successful"], request_counts["errored"], request_counts["incomplete"]) == (12, 0, 0)
    assert {request["output_tokens"] for request in benchmark["requests"]["successful"]} == {16}


@pytest.mark.parametrize(
    ("library", "overflow_error"), [("langchain", "ContextOverflowError"), ("litellm", "ContextWindowExceededError")]
)
def test_chat_library_matches_the_native_route(http, url, tmp_path, library, overflow_error):
    questions = "What is the capital of France?", "And of Italy?"
    program = Path(__file__).with_name("chat_libraries.py")
    output = run_program("python", program, library, f"{url}/v1", SMOL, *questions, directory=tmp_path, cwd=tmp_path)
    results = json.loads(output.splitlines()[-1])

    messages = [{"role": "user", "content": questions[0]}]
    first_response = post_json(http, "/generate", messages=messages, max_tokens=32)["text"]
    assert "Paris" in first_response
    assert results["chat"] == results["stream"] == first_response
    messages += [{"role": "assistant", "content": first_response}, {"role": "user", "content": questions[1]}]
    assert results["replays"] == [post_json(http, "/generate", messages=messages, max_tokens=32)["text"]] * 2
    assert results["structured"]["name"] in ("Paris", "Rome")
    assert overflow_error in results["overflow_errors"]

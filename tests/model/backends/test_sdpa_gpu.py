"""The torch backend as a GPU runs it. Tests marked `cuda` need one; the same bodies also run on the CPU or a fake."""

import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from engine_cases import (
    CPU,
    PROMPT,
    WINDOW,
    assert_results_match,
    load_sdpa_runner,
    measure_logprob_error,
    run_every_feature,
)
from fake_gpu import CUDA, DeviceCalls, FakeGpu, WrongDeviceError
from server_process import REPOSITORY_ROOT
from tiny_models import ARCHITECTURES
from torch.nn.attention.bias import CausalBias

from clearhead_model.backends import sizing
from clearhead_model.backends.sdpa import backend, logits
from clearhead_model.backends.sdpa.calls import list_self_keys, plan_calls
from clearhead_model.config import PAGE_SIZE, ModelConfig
from clearhead_model.errors import ClearheadError
from clearhead_model.interventions import NO_INTERVENTIONS
from clearhead_model.params import SamplingMetadata, SamplingParams
from clearhead_model.runner.input_batch import Chunk, InputBatch
from clearhead_model.runner.io import NewRequest, ScheduledRequest, SchedulerOutput

GPU = pytest.param(CUDA, marks=pytest.mark.cuda, id="cuda")
DEVICES = [pytest.param(CPU, id="cpu"), GPU]
QWEN = ModelConfig(28, 1024, 3072, 16, 8, 128, 151936, 40960, 1e-6, "silu", True, False, True, (), (), (1.0,) * 64)
GIB = 1 << 30


def run_features_on(directory, device, dtype=torch.float32):
    return run_every_feature(load_sdpa_runner(directory, device, dtype))


def run_step(runner, chunks):
    """Sample one token after each chunk."""
    params = SamplingParams(0.8, 40, 0.95)
    new_requests = [NewRequest(index, [], chunk.interventions, 2, params) for index, chunk in enumerate(chunks)]
    runner.update_requests(SchedulerOutput([], new_requests))
    runner.start_step([ScheduledRequest(index, chunk, max_token_count=1) for index, chunk in enumerate(chunks)])
    return runner.finish_step().wait_for_output()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("gpu", [FakeGpu, pytest.param(nullcontext, marks=pytest.mark.cuda)], ids=["fake", "cuda"])
def test_every_feature_matches_the_cpu(architecture_directories, architecture, gpu):
    expected = run_features_on(architecture_directories[architecture], CPU)
    with gpu():
        results = run_features_on(architecture_directories[architecture], CUDA)
        rounded = run_features_on(architecture_directories[architecture], CUDA, torch.bfloat16)
    assert_results_match(results, expected)
    for (_, values), (_, rounded_values) in zip(results, rounded, strict=True):
        assert rounded_values.shape == values.shape
        assert np.isfinite(rounded_values).all()


@pytest.mark.parametrize("module", [backend, logits])
def test_fake_gpu_detects_a_missing_upload(architecture_directories, monkeypatch, module):
    monkeypatch.setattr(module, "upload", lambda array, device: torch.from_numpy(array))
    with FakeGpu(), pytest.raises(WrongDeviceError, match="both devices"):
        run_features_on(architecture_directories["llama"], CUDA)


def test_fake_gpu_detects_a_missing_download(architecture_directories, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: tensor)
    with FakeGpu(), pytest.raises(WrongDeviceError, match="NumPy cannot read"):
        run_features_on(architecture_directories["llama"], CUDA)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(("dtype", "mean_error"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
def test_logprobs_match_transformers(architecture_directories, architecture, device, dtype, mean_error):
    runner = load_sdpa_runner(architecture_directories[architecture], device, dtype)
    assert measure_logprob_error(runner, architecture_directories[architecture], 20) < mean_error


def create_prefill(start, stop, interventions=NO_INTERVENTIONS):
    return [Chunk(PROMPT[start:stop], start, range(3), interventions)]


def create_decodes(request_count):
    """Requests of different lengths, half of them with a window."""
    return [
        Chunk([index], 9 * index, range(3), (NO_INTERVENTIONS, WINDOW)[index % 2])
        for index in range(1, request_count + 1)
    ]


STEPS = {  # the chunks, their dtype, and the kernel that a GPU must choose
    "prompt": (lambda: create_prefill(0, 150), torch.bfloat16, "flash"),
    "prompt after cached pages": (lambda: create_prefill(PAGE_SIZE, 150), torch.bfloat16, "flash"),
    "prompt with a window": (lambda: create_prefill(0, 150, WINDOW), torch.bfloat16, "efficient"),
    "prompt in float32": (lambda: create_prefill(PAGE_SIZE, 150), torch.float32, "efficient"),
    "decoding": (lambda: create_decodes(16), torch.bfloat16, "efficient"),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("step", STEPS)
def test_one_fused_kernel_runs_per_layer(architecture_directories, device, step):
    create_chunks, dtype, kernel = STEPS[step]
    runner = load_sdpa_runner(architecture_directories["llama"], device, dtype)
    run_step(runner, create_prefill(0, 150))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run_step(runner, create_chunks())
    op_counts = {event.key: event.count for event in profile.key_averages() if "attention" in event.key}
    op = f"_{kernel}_attention_forward" if device == CUDA else "_scaled_dot_product_flash_attention_for_cpu"
    assert op_counts.get(f"aten::{op}") == runner.model.config.num_hidden_layers, op_counts


@pytest.mark.parametrize("start", [0, PAGE_SIZE])
def test_cpu_builds_no_causal_mask_per_layer(architecture_directories, start):
    runner = load_sdpa_runner(architecture_directories["llama"], CPU, torch.float32)
    run_step(runner, create_prefill(0, 150))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run_step(runner, create_prefill(start, 150))
    op_names = {event.key for event in profile.key_averages()}
    assert "aten::scaled_dot_product_attention" in op_names
    assert "aten::tril" not in op_names


def measure_traffic(directory, chunks, dtype=torch.bfloat16):
    with FakeGpu() as gpu:
        runner = load_sdpa_runner(directory, CUDA, dtype)
        run_step(runner, create_prefill(0, 150))
        gpu.calls = DeviceCalls()
        output = run_step(runner, chunks)
    assert len(output.token_ids) == len(chunks)
    assert not output.errors
    return gpu.calls


@pytest.mark.parametrize("step", STEPS)
def test_arguments_meet_the_fused_kernels_conditions(architecture_directories, step):
    create_chunks, dtype, kernel = STEPS[step]
    (queries, keys, values, mask), _ = measure_traffic(
        architecture_directories["llama"], create_chunks(), dtype
    ).attention
    assert queries.shape[:2] == keys.shape[:2] == values.shape[:2]
    for tensor in (queries, keys, values):
        assert (tensor.dtype, tensor.ndim, tensor.stride(-1)) == (dtype, 4, 1)
        assert all(stride % 8 == 0 for stride in (tensor.storage_offset(), *tensor.stride()[:-1]))
    if kernel == "flash":
        assert isinstance(mask, CausalBias)
        assert mask.numel() == 0
    elif not isinstance(mask, CausalBias):  # otherwise SDPA would convert or pad it in every layer
        assert (mask.dtype, mask.stride(-1)) == (dtype, 1)
        assert all(stride % 16 == 0 for stride in mask.stride()[:-1])


@pytest.mark.parametrize("request_count", [1, 16])
def test_decode_step_makes_four_uploads_and_one_download(architecture_directories, request_count):
    traffic = measure_traffic(architecture_directories["llama"], create_decodes(request_count))
    assert (traffic.uploads, traffic.downloads, len(traffic.attention)) == (4, 1, 2)


@pytest.mark.cuda
def test_decode_step_waits_for_the_gpu_once(architecture_directories):
    runner = load_sdpa_runner(architecture_directories["llama"], CUDA, torch.bfloat16)
    run_step(runner, create_prefill(0, 150))
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="called a synchronizing") as warned:
            run_step(runner, create_decodes(16))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in warned) == 1


def list_gather_shapes(lengths, max_page_count, interventions=NO_INTERVENTIONS):
    batch = InputBatch([Chunk([0], length - 1, range(512), interventions) for length in lengths], [None])
    return [
        tuple(call.pages.shape)
        for call in plan_calls(list_self_keys(batch, None), None, max_page_count, CPU, torch.float32)
    ]


def test_gathered_pages_are_bounded():
    assert list_gather_shapes([100, 900, 500], 512) == [(3, 15)]
    assert list_gather_shapes([32000], 512, WINDOW) == [(1, 2)]
    assert list_gather_shapes([6400] * 12, 512) == [
        (5, 100),
        (5, 100),
        (2, 100),
    ]  # which fit the cache by sharing a prefix
    assert list_gather_shapes([32000] + [100] * 255, 10**6) == [(2, 500), (254, 2)]


@pytest.mark.parametrize("device", DEVICES)
def test_draws_follow_the_filtered_distribution(device):
    """Rows with different settings share the call. Evenly spaced points give each token exactly its share."""
    row = torch.tensor([0.1, 0.0, 0.4, 0.2, 0.0, 0.3]).log()
    expected = {
        (0.0, 6, 1.0, 0.0): [0, 0, 1, 0, 0, 0],
        (1.0, 6, 1.0, 0.0): [1, 0, 4, 2, 0, 3],
        (0.5, 6, 1.0, 0.0): [1, 0, 16, 4, 0, 9],
        (1.0, 2, 1.0, 0.0): [0, 0, 4, 0, 0, 3],
        (1.0, 3, 0.5, 0.0): [0, 0, 4, 0, 0, 3],
        (1.0, 6, 1.0, 0.4): [0, 0, 4, 2, 0, 3],
    }
    points = 630
    draws = [SamplingMetadata(*settings, (at + 0.5) / points) for settings in expected for at in range(points)]
    tokens = np.reshape(logits.sample_tokens(row.to(device).expand(len(draws), -1), draws).tolist(), (-1, points))
    for drawn, shares in zip(tokens, expected.values(), strict=True):
        assert np.bincount(drawn, minlength=6).tolist() == [points * share // sum(shares) for share in shares]


@pytest.mark.parametrize("free", [3 * GIB, 24 * GIB, 80 * GIB])
def test_cache_takes_most_of_the_free_memory(free):
    capacity = sizing.fit_capacity(QWEN, torch.bfloat16, 32768, free)
    spare = free - 2 * 440_401_920 - 4 * 155_582_464  # Qwen3-0.6B's layers, and its head in float32
    cache = capacity.page_count * sizing.get_page_bytes(QWEN, torch.bfloat16)
    step = (
        capacity.max_num_batched_tokens * QWEN.row_bytes
        + capacity.max_logit_rows * QWEN.vocab_size * sizing.LOGIT_BYTES
    )
    assert 0.7 * spare < cache < 0.9 * spare - step
    assert capacity.max_model_len == min(32768, capacity.page_count * PAGE_SIZE)


def test_model_that_does_not_fit_is_refused():
    with pytest.raises(ClearheadError, match="too little memory on the GPU: 1024 MiB are free"):
        sizing.fit_capacity(QWEN, torch.bfloat16, 32768, GIB)


def test_server_sizes_itself_from_the_gpu(monkeypatch):
    pytest.importorskip("clearhead_service.limits", reason="the other tests here need only the model and the engine")
    from clearhead_model.backends.registry import BackendConfig
    from clearhead_service.limits import DEFAULT_MEMORY, compute_limits
    from clearhead_service.settings import Settings

    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (40 * GIB, 80 * GIB))
    plan = BackendConfig(SimpleNamespace(config=QWEN, dtype=torch.bfloat16), "cuda", "bfloat16", "torch")
    limits, capacity = compute_limits(Settings(memory=None), plan, 1)
    assert 25 * GIB < capacity.page_count * plan.page_bytes < 30 * GIB
    assert (capacity.max_model_len, capacity.max_num_batched_tokens, capacity.max_logit_rows) == (32768, 4096, 256)
    assert limits.memory <= DEFAULT_MEMORY
    _, capacity = compute_limits(Settings(memory=GIB // 4), plan, 1)
    assert capacity.page_count * plan.page_bytes < GIB // 4


@pytest.mark.slow
def test_benchmark_runs_without_the_http_stack():
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['fastapi', 'uvicorn', 'pydantic_settings']));"
        "from loadtests import gpu; gpu.SHAPES.clear(); gpu.SHAPES['tiny'] = 'qwen3', 2, 64, 96, 4, 2, 16, 400;"
        "gpu.main()"
    )
    flags = ["--device", "cpu", "--batch", "1", "3", "--prompt", "8", "--output", "4", "--long-prompt", "70"]
    result = subprocess.run([sys.executable, "-c", script, *flags], cwd=REPOSITORY_ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    rows = [line.split(" | ")[:2] for line in result.stdout.splitlines() if line.startswith("| tiny")]
    assert rows == [["| tiny", "1"], ["| tiny", "3"], ["| tiny", "70"]]

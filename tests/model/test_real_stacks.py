"""Real encoders and encoder-decoders against transformers. With -s, it prints the errors of docs/models.md."""

import pytest
import torch
from server_process import PROSE
from stack_cases import CAPACITY, Case, load_network, run_cases, run_reference
from transformers import AutoTokenizer

from clearhead_model.backends.registry import select_backend
from clearhead_model.loader.checkpoint import Checkpoint
from clearhead_model.loader.hub import fetch_checkpoint

pytestmark = pytest.mark.exhaustive

MODELS = [
    "google-bert/bert-base-uncased",
    "distilbert/distilbert-base-uncased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "google-t5/t5-small",
    "google/flan-t5-small",
    "google/flan-t5-base",
    "facebook/bart-large-cnn",
]
BACKENDS = ("torch", "float32"), ("auto", "float32"), ("auto", "bfloat16"), ("auto", "int8")
SOURCE_LENGTH, OUTPUT_LENGTH = 200, 48


def create_prose_case(directory, config, start):
    """An encoder gets masks at every fifth token. An encoder-decoder gets its own greedy summary."""
    tokenizer, text = AutoTokenizer.from_pretrained(directory), PROSE[start : start + 8 * SOURCE_LENGTH]
    source, prompt = tokenizer.encode(f"summarize: {text}", truncation=True, max_length=SOURCE_LENGTH), []
    if config.architecture == "encoder":
        source[3:-1:5] = [tokenizer.mask_token_id] * len(source[3:-1:5])
    else:
        network, lengths = (
            load_network(directory, config.architecture),
            dict.fromkeys(("min_length", "max_length"), OUTPUT_LENGTH),
        )
        prompt = network.generate(torch.tensor([source]), num_beams=1, do_sample=False, **lengths)[0].tolist()
    return Case(len(source), len(prompt), token_ids={"encoder": source, "decoder": prompt})


def measure_errors(results, references, rows):
    """Return the largest error of a map, and the mean error of the logprob of the reference's best token."""
    map_errors, logprob_errors = [], []
    for result, reference in zip(results, references, strict=True):
        map_errors += [(result[kind] - reference[kind]).abs().max() for kind in reference if kind != "logits"]
        expected, best = reference["logits"][0, rows].log_softmax(-1).max(-1, keepdim=True)
        logprob_errors.append((result["logits"][0, rows].log_softmax(-1).gather(1, best) - expected).abs())
    return max(map_errors).item(), torch.cat(logprob_errors).mean().item()


@pytest.mark.parametrize("model", MODELS)
def test_real_checkpoint_matches_transformers(model):
    directory = fetch_checkpoint(model)
    checkpoint = Checkpoint(directory)
    cases = [create_prose_case(directory, checkpoint.config, start) for start in (0, 5000)]
    references = [run_reference(directory, checkpoint.config, case) for case in cases]
    load_network.cache_clear()
    rows = slice(3, -1, 5) if checkpoint.config.architecture == "encoder" else slice(None)
    for kernels, dtype in BACKENDS:
        results = run_cases(select_backend(checkpoint, "cpu", dtype, kernels).load_model(CAPACITY, 1).model, cases, 100)
        map_error, logprob_error = measure_errors(results, references, rows)
        print(
            f"{model} --kernels {kernels} --dtype {dtype}: map error {map_error:.2g}, logprob error {logprob_error:.2g}"
        )
        if dtype == "float32":
            assert map_error <= 1e-4
            for result, reference in zip(results, references, strict=True):
                assert result["logits"].argmax(-1).equal(reference["logits"].argmax(-1))

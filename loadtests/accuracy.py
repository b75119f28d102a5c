"""The mean absolute logprob error of each target, against transformers in float32."""

import math
from collections.abc import Callable, Mapping
from statistics import fmean

import httpx

from .errors import LoadTestError
from .prose import PromptSampler
from .report import print_progress
from .transformers_baseline import TransformersBaseline

# (token IDs, reference logprobs) -> the target's logprobs of every token but the first
Scorer = Callable[[list[int], list[float]], list[float]]


def score_clearhead(url: str, token_ids: list[int], _expected: list[float]) -> list[float]:
    body = {"prompt": token_ids, "heads": [], "logprobs": 0}
    response = httpx.post(f"{url}/attention", json=body, timeout=120, trust_env=False)
    return list(response.raise_for_status().json()["logprobs"][1:])


def score_llama_cpp(url: str, token_ids: list[int], expected: list[float]) -> list[float]:
    """llama.cpp returns no prompt logprobs, only the most probable next tokens.

    At each position, a known logit bias moves the true token into those, and is then removed from its probability.
    """
    sampling_fields = {
        "n_predict": 1,
        "n_probs": 5,
        "post_sampling_probs": True,
        "samplers": [],
        "seed": 0,
        "id_slot": 0,
    }
    logprobs = []
    with httpx.Client(base_url=url, timeout=120, trust_env=False) as http:
        for position, (token_id, expected_logprob) in enumerate(zip(token_ids[1:], expected, strict=True), start=1):
            bias = 2 - expected_logprob
            body = sampling_fields | {"prompt": token_ids[:position], "logit_bias": [[token_id, bias]]}
            [step] = http.post("/completion", json=body).raise_for_status().json()["completion_probabilities"]
            biased_prob = next((entry["prob"] for entry in step["top_probs"] if entry["id"] == token_id), None)
            if biased_prob is None:
                raise LoadTestError(f"llama.cpp did not return token_id={token_id}: check that --gguf matches --model")
            logprobs.append(math.log(biased_prob / (biased_prob + (1 - biased_prob) * math.exp(bias))))
    return logprobs


def measure_logprob_errors(
    scorers: Mapping[str, Scorer], model: str, prompt_sampler: PromptSampler, excerpt_length: int, thread_count: int
) -> dict[str, float]:
    reference = TransformersBaseline(model, "float32", "eager", thread_count)
    references = [
        (token_ids, reference.compute_logprobs(token_ids))
        for token_ids in prompt_sampler.get_fixed_excerpts(excerpt_length)
    ]
    errors = {}
    for name, score in scorers.items():
        pairs = [
            pair
            for token_ids, expected in references
            for pair in zip(score(token_ids, expected), expected, strict=True)
        ]
        errors[name] = fmean(abs(actual_logprob - expected_logprob) for actual_logprob, expected_logprob in pairs)
        print_progress(f"{name}: mean logprob error {errors[name]:.5f}")
    return errors

"""transformers, in process: the reference for logprobs, and the baseline for attention and batched generation."""

from time import perf_counter
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from .results import RequestTiming, RunResult
from .workloads import Workload


class TransformersBaseline:
    def __init__(self, model: str, dtype: str, attn_implementation: str, thread_count: int) -> None:
        torch.set_num_threads(thread_count)
        self.model: Any = AutoModelForCausalLM.from_pretrained(
            model, dtype=dtype, attn_implementation=attn_implementation
        )

    @torch.inference_mode()
    def compute_logprobs(self, token_ids: list[int]) -> list[float]:
        """Return the logprob of every token but the first."""
        tokens = torch.tensor(token_ids)
        logprobs = self.model(tokens[None]).logits[0, :-1].log_softmax(-1)  # [tokens - 1, vocab]
        return list(logprobs.gather(1, tokens[1:, None])[:, 0].tolist())

    @torch.inference_mode()
    def compute_attention_maps(self, token_ids: list[int]) -> None:
        """Compute all maps, since transformers cannot select any. Skip the LM head and the KV cache."""
        self.model.base_model(torch.tensor([token_ids]), output_attentions=True, use_cache=False)

    @torch.inference_mode()
    def run_workload(self, workload: Workload, prompts: list[list[int]]) -> RunResult:
        """Call `generate` on consecutive full batches. It does not stream, so a batch has one arrival time."""
        sampling = {name: workload.request_fields[name] for name in ("temperature", "top_p", "top_k")}
        lengths = {"min_new_tokens": workload.output_length, "max_new_tokens": workload.output_length}
        timings, start = [], perf_counter()
        for batch in torch.split(torch.tensor(prompts), workload.client_count):
            send_time = perf_counter()
            sequences = self.model.generate(
                batch, attention_mask=torch.ones_like(batch), pad_token_id=0, do_sample=True, **sampling, **lengths
            )
            timings += [
                RequestTiming(send_time, [perf_counter()], len(sequence) - workload.prompt_length)
                for sequence in sequences
            ]
        return RunResult(timings, perf_counter() - start)

"""Prompts sampled from English prose. They are token IDs, so that every server gets exactly the same work."""

import random
from pydoc_data.topics import topics

from transformers import AutoConfig, PreTrainedTokenizerFast

from .workloads import Workload

TEXT = " ".join(" ".join(topics.values()).split())
EXCERPT_COUNT, EXCERPT_TOKENS = 4, 256  # for measuring logprob errors


class PromptSampler:
    def __init__(self, model: str) -> None:
        self.tokenizer = PreTrainedTokenizerFast.from_pretrained(model)  # tokenizer.json, unchanged
        self.max_model_len: int = AutoConfig.from_pretrained(model).max_position_embeddings
        self.token_ids = self.encode_text(TEXT)
        self.first_token_ids = sorted(set(range(self.tokenizer.vocab_size)) - set(self.tokenizer.added_tokens_decoder))
        self.rng = random.Random()  # unseeded: a second run must not hit the prefix cache

    def encode_text(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def sample_prompt(self, length: int) -> list[int]:
        """Return one random token followed by a random excerpt."""
        start = self.rng.randrange(len(self.token_ids) - length)
        return [self.rng.choice(self.first_token_ids), *self.token_ids[start : start + length - 1]]

    def sample_prompts(self, workload: Workload) -> list[list[int]]:
        return [self.sample_prompt(workload.prompt_length) for _ in range(workload.request_count)]

    def get_fixed_excerpts(self, length: int) -> list[list[int]]:
        """Return evenly spaced ASCII excerpts. llama.cpp reports no probability for a partial UTF-8 character."""
        token_ids = self.encode_text(TEXT.encode("ascii", "ignore").decode())
        stride = len(token_ids) // EXCERPT_COUNT
        return [token_ids[index * stride : index * stride + length] for index in range(EXCERPT_COUNT)]

"""The workloads of encoders and encoder-decoders: their inputs, their requests, and the comparison of their outputs."""

import base64
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, Protocol

import numpy as np

from .workloads import JsonObject

Batch = list[Any]  # the items that are submitted at once: texts, or [query, document] pairs
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TRANSLATOR, SUMMARIZER = "google-t5/t5-small", "facebook/bart-large-cnn"
TRANSLATION_PREFIX = "translate English to French: "


@dataclass(frozen=True)
class BatchRun:
    seconds: float
    outputs: list[Any]  # one per item, in order
    input_token_count: int

    @property
    def items_per_second(self) -> float:
        return len(self.outputs) / self.seconds


class Task(Protocol):
    path: str
    peer_module: str
    difference_name: str
    max_differences: tuple[float, float]  # in float32, and at a lower precision

    def create_bodies(self, batch: Batch, output_length: int) -> list[JsonObject]:
        """Return the requests for `batch`, which are sent concurrently."""

    def parse_outputs(self, response: JsonObject) -> list[Any]: ...

    def compute_difference(self, outputs: list[Any], peer_outputs: list[Any]) -> float: ...


class Embedding:
    path, peer_module = "/v1/embeddings", "openvino_encoder_worker"
    difference_name, max_differences = "largest cosine distance", (1e-5, 1e-2)

    def create_bodies(self, batch: Batch, output_length: int) -> list[JsonObject]:
        return [{"input": batch, "encoding_format": "base64"}]

    def parse_outputs(self, response: JsonObject) -> list[Any]:
        return [np.frombuffer(base64.b64decode(item["embedding"]), np.float32) for item in response["data"]]

    def compute_difference(self, outputs: list[Any], peer_outputs: list[Any]) -> float:
        left, right = np.array(outputs, np.float64), np.array(peer_outputs, np.float64)
        cosines = np.vecdot(left, right) / np.linalg.norm(left, axis=1) / np.linalg.norm(right, axis=1)
        return float(1 - cosines.min())


class Reranking:
    path, peer_module = "/v1/rerank", "openvino_encoder_worker"
    difference_name, max_differences = "largest logit difference", (1e-3, 0.5)

    def create_bodies(self, batch: Batch, output_length: int) -> list[JsonObject]:
        return [{"query": batch[0][0], "documents": [document for _, document in batch], "raw_scores": True}]

    def parse_outputs(self, response: JsonObject) -> list[Any]:
        return [[item["relevance_score"]] for item in sorted(response["results"], key=lambda item: item["index"])]

    def compute_difference(self, outputs: list[Any], peer_outputs: list[Any]) -> float:
        return float(np.abs(np.subtract(outputs, peer_outputs)).max())


class Generation:
    path, peer_module = "/generate", "ctranslate2_worker"
    # Greedy outputs diverge at the first near tie, which two different quantizations soon resolve differently.
    difference_name, max_differences = "fraction of tokens after a divergence", (0.05, 0.9)

    def create_bodies(self, batch: Batch, output_length: int) -> list[JsonObject]:
        return [{"prompt": text, "min_tokens": output_length, "max_tokens": output_length} for text in batch]

    def parse_outputs(self, response: JsonObject) -> list[Any]:
        return [response["token_ids"]]

    def compute_difference(self, outputs: list[Any], peer_outputs: list[Any]) -> float:
        """The last token is ignored, because a checkpoint may force it to be EOS, which CTranslate2 does not do."""
        matches = [np.equal(left[:-1], right[:-1]) for left, right in zip(outputs, peer_outputs, strict=True)]
        return float(1 - np.cumprod(matches, axis=1).mean())


@dataclass(frozen=True)
class EncoderWorkload:
    task: Task
    default_model: str
    input_type: Literal["sentence", "paragraph", "pair"]
    batch_size: int
    batch_count: int  # per round
    output_length: int = 0
    prefix: str = ""

    def generate_batches(self, sentences: Iterator[str], paragraphs: Iterator[str]) -> Iterator[Batch]:
        while True:
            texts = islice(sentences if self.input_type == "sentence" else paragraphs, self.batch_size)
            if self.input_type == "pair":
                query = next(sentences)
                yield [[query, document] for document in texts]
            else:
                yield [self.prefix + text for text in texts]


EMBEDDING, RERANKING, GENERATION = Embedding(), Reranking(), Generation()
ENCODER_WORKLOADS = {
    "query": EncoderWorkload(EMBEDDING, EMBEDDER, "sentence", batch_size=1, batch_count=100),
    "index": EncoderWorkload(EMBEDDING, EMBEDDER, "paragraph", batch_size=32, batch_count=2),
    "rerank": EncoderWorkload(RERANKING, RERANKER, "pair", batch_size=32, batch_count=2),
    "translate": EncoderWorkload(GENERATION, TRANSLATOR, "sentence", 1, 6, output_length=32, prefix=TRANSLATION_PREFIX),
    "translate-16": EncoderWorkload(
        GENERATION, TRANSLATOR, "sentence", 16, 2, output_length=32, prefix=TRANSLATION_PREFIX
    ),
    "summarize": EncoderWorkload(GENERATION, SUMMARIZER, "paragraph", batch_size=1, batch_count=1, output_length=64),
}

"""Embeddings, reranking and classification: each request as a `PoolingJob`, and its response."""

import base64
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from clearhead_model.params import PoolingParams
from clearhead_model.pooled_heads import ACTIVATIONS, Classifier, Embedder, TextSettings, Vector

from ..errors import RequestError
from ..protocol.encoders import ClassifyItem, ClassifyRequest, EmbeddingRequest, PoolingOptions, RerankRequest, TextPair
from ..text.batches import EncoderInput
from .admission import AdmissionController
from .context import RequestContext
from .inputs import InputProcessor
from .outputs import LargeItems
from .pooling import ConverterFactory, PoolingJob, run_pooling_job
from .pooling_inputs import Item, PoolingInputProcessor

FIRST_TOKEN_POOLING = PoolingParams(("cls",))
POINTER_BYTES, RESULT_BYTES, LABEL_SCORE_BYTES = 8, 1024, 320
DIMENSION_BYTES = 10  # a float32, and its base64


def list_embedding_items(body: EmbeddingRequest) -> list[Item]:
    if isinstance(body.input, str) or not body.input or isinstance(body.input[0], int):
        return [Item("input", cast(str | list[int], body.input))]
    return [Item(f"input.{index}", cast(str | list[int], content)) for index, content in enumerate(body.input)]


def create_classify_item(param: str, item: ClassifyItem) -> Item:
    if isinstance(item, TextPair):
        return Item(param, item.text, item.text_pair)
    return Item(param, item) if isinstance(item, str) else Item(param, *item)


def format_usage(context: RequestContext) -> dict[str, int]:
    assert context.usage is not None
    return {"prompt_tokens": context.usage.prompt_tokens, "total_tokens": context.usage.prompt_tokens}


def mark_truncation(encoder_input: EncoderInput) -> dict[str, bool]:
    return {"truncated": True} if encoder_input.is_truncated else {}


class EncoderTasks:
    """The caller checks that `head` supports a task. Responses lack their `model` field."""

    def __init__(
        self,
        head: Embedder | Classifier,
        settings: TextSettings,
        inputs: InputProcessor,
        admission: AdmissionController,
    ) -> None:
        self.head, self.admission = head, admission
        self.processor = PoolingInputProcessor(inputs, settings)

    async def embed(self, body: EmbeddingRequest, context: RequestContext) -> dict[str, Any]:
        embedder, processor, items = cast(Embedder, self.head), self.processor, list_embedding_items(body)
        if body.dimensions and body.dimensions > embedder.dimensions:
            message = f"dimensions is {body.dimensions}, but the model's embeddings have {embedder.dimensions}"
            raise RequestError(message, "dimensions")
        has_text = isinstance(items[0].content, str)
        if body.prompt_name and not has_text:
            raise RequestError("prompt_name needs text: token ids are used as they are", "prompt_name")
        prompt = processor.get_prompt(body.prompt_name) if has_text else ""
        start = 0 if embedder.include_prompt else processor.count_prompt_tokens(prompt)

        def compute_embedding(pooled: Vector) -> Vector | str:
            vector = embedder.compute_embedding(pooled, body.dimensions)
            return vector if body.encoding_format == "float" else base64.b64encode(vector.tobytes()).decode()

        inputs, embeddings = await self._run_job(
            body,
            context,
            items,
            lambda: partial(processor.convert_items, prompt, body.truncate),
            PoolingParams(embedder.pooling_modes, start),
            compute_embedding,
            DIMENSION_BYTES * embedder.dimensions,
        )
        data = LargeItems(
            {"object": "embedding", "index": index, "embedding": embedding} | mark_truncation(inputs[index])
            for index, embedding in enumerate(embeddings)
        )
        return {"object": "list", "data": data, "usage": format_usage(context)}

    async def rerank(self, body: RerankRequest, context: RequestContext) -> dict[str, Any]:
        classifier, processor = cast(Classifier, self.head), self.processor
        texts = [document if isinstance(document, str) else document.text for document in body.documents]
        inputs, logits = await self._run_job(
            body,
            context,
            [Item(f"documents.{index}", text) for index, text in enumerate(texts)],
            lambda: partial(
                processor.convert_documents, processor.encode_query(body.query), body.max_tokens_per_doc, body.truncate
            ),
            FIRST_TOKEN_POOLING,
            classifier.compute_logits,
        )
        # Ranking by logit keeps the order where the sigmoid saturates.
        all_logits = np.concatenate(logits)
        scores = (all_logits if body.raw_scores else ACTIVATIONS["sigmoid"](all_logits)).tolist()
        results = [
            {"index": index, "relevance_score": scores[index]}
            | mark_truncation(inputs[index])
            | ({"document": {"text": texts[index]}} if body.return_documents else {})
            for index in np.argsort(-all_logits, kind="stable")[: body.top_n].tolist()
        ]
        return {"results": results, "usage": format_usage(context)}

    async def classify(self, body: ClassifyRequest, context: RequestContext) -> dict[str, Any]:
        classifier, processor = cast(Classifier, self.head), self.processor
        activate = ACTIVATIONS["identity" if body.raw_scores else classifier.score_activation]
        if isinstance(body.input, list):
            items = [create_classify_item(f"input.{index}", item) for index, item in enumerate(body.input)]
        else:
            items = [create_classify_item("input", body.input)]

        def score_labels(pooled: Vector) -> list[dict[str, Any]]:
            logits = classifier.compute_logits(pooled)
            scores, order = activate(logits).tolist(), np.argsort(-logits, kind="stable").tolist()
            return [{"label": classifier.labels[index], "score": scores[index]} for index in order]

        _, results = await self._run_job(
            body,
            context,
            items,
            lambda: partial(processor.convert_items, processor.get_prompt(None), body.truncate),
            FIRST_TOKEN_POOLING,
            score_labels,
            LABEL_SCORE_BYTES * len(classifier.labels),
        )
        return {"results": LargeItems(results), "usage": format_usage(context)}

    async def _run_job[Result](
        self,
        body: PoolingOptions,
        context: RequestContext,
        items: Sequence[Item],
        create_converter: ConverterFactory,
        pooling: PoolingParams,
        compute_result: Callable[[Vector], Result],
        value_bytes: int = 0,
    ) -> tuple[list[EncoderInput], list[Result]]:
        context.estimate_size(body)
        item_bytes = POINTER_BYTES * self.processor.max_length + RESULT_BYTES + value_bytes
        interventions = self.processor.inputs.create_interventions(body)
        job = PoolingJob(items, create_converter, pooling, interventions, compute_result, item_bytes)
        return await run_pooling_job(job, context, self.admission)

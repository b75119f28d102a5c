"""Admit, tokenize and pool the items of an embedding, rerank or classify request."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, chain

import numpy as np

from clearhead_model.interventions import Interventions
from clearhead_model.params import PoolingParams
from clearhead_model.pooled_heads import Vector

from ..engine.async_engine import OutputCollector
from ..engine.request import EngineRequest
from ..errors import UnavailableError
from ..protocol.native_responses import Usage
from ..text.batches import EncoderInput
from .admission import AdmissionController, convert_engine_error
from .context import MIN_TURN_BYTES, RequestContext
from .pooling_inputs import Item
from .sizes import SEQUENCE_BYTES, check_response_bytes

# A long list is submitted in groups, so that it never fills the queue. One waits while another runs.
GROUP_SIZE, MAX_SUBMITTED_GROUPS = 64, 2
TOKENIZER_BATCH_CHARACTERS = 16384  # a few milliseconds of work
MAX_INLINE_RESULTS = 4  # that are computed on the event loop, which is faster than a thread switch
TOKEN_ID_EXPANSION_FACTOR = 6  # bytes of integer objects per byte of a parsed body

# The factory tokenizes what all items share, and its result converts a batch of items.
ConverterFactory = Callable[[], Callable[[Sequence[Item]], list[EncoderInput]]]


@dataclass(frozen=True)
class PoolingJob[Result]:
    items: Sequence[Item]
    create_converter: ConverterFactory
    pooling: PoolingParams
    interventions: Interventions
    compute_result: Callable[[Vector], Result]
    item_bytes: int  # of one item's list of IDs and its result


def split_items(items: Sequence[Item]) -> Iterator[list[Item]]:
    batch: list[Item] = []
    character_count = 0
    for item in items:
        if batch and character_count + item.size > TOKENIZER_BATCH_CHARACTERS:
            yield batch
            batch, character_count = [], 0
        batch.append(item)
        character_count += item.size
    yield batch


async def tokenize_items[Result](job: PoolingJob[Result], context: RequestContext) -> list[EncoderInput]:
    if context.size < MIN_TURN_BYTES:
        return job.create_converter()(job.items)
    convert_items = await context.run_in_worker(job.create_converter)
    return list(chain.from_iterable(await context.map_in_worker(convert_items, list(split_items(job.items)))))


async def read_vectors(collector: OutputCollector) -> list[Vector]:
    vectors: dict[int, Vector] = {}
    while len(vectors) < len(collector.request_ids):
        for output in await collector.read_outputs():
            if output.error:
                raise convert_engine_error(output.error)
            if output.pooled is not None:
                vectors[output.request_index] = output.pooled
    return [vectors[index] for index in range(len(vectors))]


def compute_results[Result](job: PoolingJob[Result], vectors: list[Vector]) -> list[Result]:
    if not np.isfinite(vectors).all():
        raise UnavailableError("the model's output has NaN or infinite values: serve it with --dtype float32")
    return [job.compute_result(vector) for vector in vectors]


async def run_pooling_job[Result](
    job: PoolingJob[Result], context: RequestContext, admission: AdmissionController
) -> tuple[list[EncoderInput], list[Result]]:
    """Every item is validated before any runs."""
    sequence_count = min(len(job.items), GROUP_SIZE * MAX_SUBMITTED_GROUPS)
    byte_count = len(job.items) * job.item_bytes + sequence_count * SEQUENCE_BYTES
    byte_count += TOKEN_ID_EXPANSION_FACTOR * context.size
    with admission.hold_queue_slots(context, sequence_count):
        check_response_bytes(admission.limits, byte_count, job.items[0].param.partition(".")[0])
        await admission.reserve_memory(context, byte_count).granted.wait()
        inputs = await tokenize_items(job, context)
    context.usage = Usage(sum(len(encoder_input.ids) for encoder_input in inputs), 0, 0)
    submitted: deque[OutputCollector] = deque()
    results: list[Result] = []

    async def collect_group() -> None:
        vectors = await read_vectors(submitted.popleft())
        if len(vectors) <= MAX_INLINE_RESULTS:
            results.extend(compute_results(job, vectors))
        else:
            results.extend(await context.run_in_worker(compute_results, job, vectors))

    modes, start = job.pooling
    for group in batched(inputs, GROUP_SIZE):
        if len(submitted) == MAX_SUBMITTED_GROUPS:
            await collect_group()
        requests = [
            EngineRequest(
                task="pool",
                prompt=(),
                source=encoder_input.ids,
                pair_start=encoder_input.pair_start,
                pooling=PoolingParams(
                    modes, min(start, len(encoder_input.ids) - 1)
                ),  # a text may merge into its prompt
                interventions=job.interventions,
                tenant=context.tenant,
            )
            for encoder_input in group
        ]
        submitted.append(admission.submit_requests(context, requests))
    while submitted:
        await collect_group()
    return inputs, results

"""Time batches of an encoder's workload: on Clearhead over HTTP, and on a peer in its own process."""

import asyncio
import json
from dataclasses import dataclass
from time import perf_counter

import httpx
import uvloop

from .client import REQUEST_TIMEOUT_SECONDS
from .encoder_tasks import Batch, BatchRun, EncoderWorkload
from .errors import HttpStatusError
from .transport import ResponseStream, encode_request, open_connection
from .workers import WorkerProcess


async def time_request_groups(url: str, groups: list[list[bytes]]) -> tuple[float, list[bytes]]:
    """Send each group's encoded requests at once, after the previous group's responses. Return seconds and bodies.

    The connections persist, and nothing is encoded or parsed while the clock runs: a query takes a few milliseconds.
    """
    connections = [await open_connection(httpx.URL(url)) for _ in groups[0]]
    bodies = []
    try:
        async with asyncio.timeout(REQUEST_TIMEOUT_SECONDS):
            start = perf_counter()
            for requests in groups:
                for (_, writer), request in zip(connections, requests, strict=True):
                    writer.write(request)
                for connection in connections:
                    response = ResponseStream(*connection)
                    bodies.append(b"".join([chunk async for chunk in response]))
                    if (status_code := response.parser.get_status_code()) != httpx.codes.OK:
                        raise HttpStatusError(status_code, bodies[-1].decode(errors="replace"))
            return perf_counter() - start, bodies
    finally:
        for _, writer in connections:
            writer.close()


def run_on_clearhead(url: str, workload: EncoderWorkload, batches: list[Batch]) -> BatchRun:
    task, groups = workload.task, []
    for batch in batches:
        bodies = task.create_bodies(batch, workload.output_length)
        requests = [httpx.Request("POST", url + task.path, json=body) for body in bodies]
        groups.append([encode_request(request, request.content) for request in requests])
    seconds, response_bodies = uvloop.run(time_request_groups(url, groups))
    responses = list(map(json.loads, response_bodies))
    outputs = [output for response in responses for output in task.parse_outputs(response)]
    return BatchRun(seconds, outputs, sum(response["usage"]["prompt_tokens"] for response in responses))


@dataclass(frozen=True)
class PeerConfig:
    batch_size: int  # a workload's batch is sorted by length, and split into batches of this size
    stream_count: int  # batches that run concurrently, each on its share of the threads

    def __str__(self) -> str:
        return f"batch size {self.batch_size}, streams {self.stream_count}"


def list_peer_configs(workload: EncoderWorkload, batch_sizes: list[int], thread_count: int) -> list[PeerConfig]:
    """Each batch size runs on all threads, and also on one stream per thread if there are enough batches."""
    return [
        PeerConfig(batch_size, stream_count)
        for batch_size in sorted({min(size, workload.batch_size) for size in batch_sizes})
        for stream_count in sorted({1, thread_count})
        if batch_size * stream_count <= workload.batch_size
    ]


def run_on_peer(peer: WorkerProcess, config: PeerConfig, workload: EncoderWorkload, batches: list[Batch]) -> BatchRun:
    response = peer.call_method("time_batches", batches=batches, output_length=workload.output_length, **vars(config))
    return BatchRun(**response)

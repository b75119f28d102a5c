"""Run OpenVINO GenAI in process, in an environment without Clearhead."""

from itertools import count
from time import perf_counter
from typing import Any

import numpy as np
import openvino  # type: ignore[import-not-found]
import openvino_genai  # type: ignore[import-not-found]

from .workers import serve_calls


class Worker:
    def __init__(self, directory: str, thread_count: int) -> None:
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.cache_size = 1  # GB, preallocated so that no run includes its growth
        properties = {"INFERENCE_NUM_THREADS": thread_count}
        self.pipeline = openvino_genai.ContinuousBatchingPipeline(directory, scheduler, "CPU", properties)
        self.request_ids = count()

    def submit_request(self, prompt: list[int], **settings: object) -> Any:
        token_ids = openvino.Tensor(np.array([prompt], dtype=np.int64))
        return self.pipeline.add_request(next(self.request_ids), token_ids, openvino_genai.GenerationConfig(**settings))

    def run_requests(self, client_count: int, prompts: list[list[int]], fields: dict[str, Any]) -> dict[str, Any]:
        settings = {"do_sample": True, "max_new_tokens": fields.pop("max_tokens"), **fields}
        timings: list[dict[str, Any]] = []
        running: list[tuple[Any, dict[str, Any]]] = []
        start = perf_counter()
        while prompts or running:
            while prompts and len(running) < client_count:
                timings.append({"send_time": perf_counter(), "arrival_times": []})
                running.append((self.submit_request(prompts.pop(0), **settings), timings[-1]))
            self.pipeline.step()
            for handle, timing in running:
                while handle.can_read():
                    for output in handle.read().values():
                        timing["arrival_times"] += [perf_counter()] * len(output.generated_ids)
            running = [entry for entry in running if entry[0].get_status() == openvino_genai.GenerationStatus.RUNNING]
        return {"timings": timings, "seconds": perf_counter() - start}

    def score_tokens(self, token_ids: list[int]) -> list[float]:
        handle = self.submit_request(token_ids, max_new_tokens=0, echo=True, logprobs=1)
        while self.pipeline.has_non_finished_requests():
            self.pipeline.step()
        return list(handle.read_all()[0].generated_log_probs[1:])


if __name__ == "__main__":
    serve_calls(Worker)

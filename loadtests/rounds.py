"""Run benchmark targets in alternating rounds, so that drift in the machine's speed affects all of them equally."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from .prose import PromptSampler
from .report import print_progress
from .results import RunResult
from .workloads import JsonObject, Workload

WorkloadRunner = Callable[[Workload, list[list[int]]], RunResult]
ResultsByTarget = dict[str, list[RunResult]]  # one result per round
COOLDOWN_SECONDS = 0.2  # for the previous target's threads to stop spinning


def alternate_targets[Target](
    targets: Iterable[Target], round_count: int, after_round: Callable[[], None] = lambda: None
) -> Iterator[tuple[int, Target]]:
    """Yield (round index, target), each after a cooldown. Each round reverses the order of the previous one."""
    order = list(targets)
    for round_index in range(round_count):
        for target in order:
            time.sleep(COOLDOWN_SECONDS)
            yield round_index, target
        order.reverse()
        time.sleep(COOLDOWN_SECONDS)
        after_round()


def run_alternating_rounds(
    runners: Mapping[str, WorkloadRunner],
    workload: Workload,
    prompt_sampler: PromptSampler,
    round_count: int,
    after_round: Callable[[], None] = lambda: None,
) -> ResultsByTarget:
    """Warm up, then run the rounds. Every run has new prompts, because two runners may share a prefix cache."""
    warm_up = workload.create_warm_up()
    for runner in runners.values():
        runner(warm_up, prompt_sampler.sample_prompts(warm_up))
    results: ResultsByTarget = {name: [] for name in runners}
    for round_index, name in alternate_targets(runners, round_count, after_round):
        result = runners[name](workload, prompt_sampler.sample_prompts(workload))
        results[name].append(result)
        print_progress(f"{workload.name}, round {round_index + 1}, {name}: {result.tokens_per_second:,.1f} tokens/s")
    return results


def get_rates(results: Sequence[RunResult]) -> list[float]:
    return [result.tokens_per_second for result in results]


def bind_request_fields(runner: WorkloadRunner, fields: JsonObject) -> WorkloadRunner:
    return lambda workload, prompts: runner(replace(workload, extra_fields=workload.extra_fields | fields), prompts)

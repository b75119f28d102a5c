"""Drive the scheduler and the model runner, one step at a time. There is no thread and no event loop here."""

from clearhead_model.runner.io import PendingOutput, SchedulerOutput
from clearhead_model.runner.model_runner import ModelRunner

from ..metrics import Metrics
from .cost import CostModel
from .kv_cache import KVCacheManager
from .planner import StepPlanner
from .request import EngineOutput
from .scheduler import Scheduler


class EngineCore:
    def __init__(self, runner: ModelRunner, metrics: Metrics, retained_page_count: int | None = None) -> None:
        """`retained_page_count` limits the prefix cache: see `KVCacheManager`. By default it may use every page."""
        capacity, config = runner.capacity, runner.model.config
        retained_count = capacity.page_count if retained_page_count is None else retained_page_count
        kv_cache, costs = KVCacheManager(capacity.page_count, retained_count), CostModel(config, capacity.throughput)
        planner = StepPlanner(kv_cache, capacity, costs, runner.max_tokens_per_step)
        self.runner, self.scheduler = runner, Scheduler(planner, config, metrics)
        self._in_flight: tuple[SchedulerOutput, PendingOutput] | None = None

    def run_step(self) -> list[tuple[int, EngineOutput]] | None:
        """Launch a step, and return the outputs of the step that completed. Return None if there was no work.

        With an asynchronous runner these are different steps: the forward pass of step n + 1 is enqueued before the
        output of step n is read, so the device runs while the host schedules and handles outputs.
        """
        step = self.scheduler.schedule_step()
        self.runner.update_requests(step)
        if not step.requests:
            return self._complete_step() if self._in_flight else None
        self.runner.start_step(step.requests)
        outputs = self._complete_step()
        self._in_flight = step, self.runner.finish_step()
        return outputs if self.runner.is_asynchronous else self._complete_step()

    def _complete_step(self) -> list[tuple[int, EngineOutput]]:
        if self._in_flight is None:
            return []
        (step, pending), self._in_flight = self._in_flight, None
        return self.scheduler.update_from_output(step, pending.wait_for_output())

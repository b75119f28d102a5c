"""The Prometheus metrics of `/metrics`."""

from bisect import bisect_left

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

SECONDS = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60


class BatchHistogram(Histogram):
    def observe_repeatedly(self, amount: float, count: int) -> None:
        """Equal to `count` calls of `observe`, which is too slow to call for every token of a large batch."""
        self._sum.inc(amount * count)
        self._buckets[bisect_left(self._upper_bounds, amount)].inc(count)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def create_gauge(name: str, description: str) -> Gauge:
            return Gauge(f"clearhead_{name}", description, registry=registry)

        def create_counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"clearhead_{name}", description, labels, registry=registry)

        def create_histogram(name: str, description: str) -> BatchHistogram:
            return BatchHistogram(f"clearhead_{name}_seconds", description, buckets=SECONDS, registry=registry)

        self.queue_length = create_gauge("queue_length", "Sequences that were accepted and wait to run.")
        self.running_requests = create_gauge("running_requests", "Sequences in the batch.")
        self.cache_usage = create_gauge("cache_usage_ratio", "Share of the KV cache that running sequences hold.")
        self.response_memory_usage = create_gauge(
            "answer_memory_usage_ratio", "Share of the memory for responses that is reserved."
        )
        self.requests = create_counter("requests", "Requests by route and outcome.", "route", "outcome")
        self.prompt_tokens = create_counter("prompt_tokens", "Prompt tokens of sequences that started.")
        self.cached_tokens = create_counter("cached_tokens", "Prompt tokens found in the prefix cache.")
        self.generated_tokens = create_counter("generated_tokens", "Tokens generated.")
        self.draft_tokens = create_counter("draft_tokens", "Draft tokens that were verified.")
        self.accepted_draft_tokens = create_counter("accepted_draft_tokens", "Draft tokens that were accepted.")
        self.preemptions = create_counter("preemptions", "Times that a sequence was preempted.")
        self.queue_time = create_histogram("queue", "From submission to the first step.")
        self.first_token_time = create_histogram("first_token", "From submission to the first token.")
        self.between_token_time = create_histogram("between_token", "From one token to the next.")

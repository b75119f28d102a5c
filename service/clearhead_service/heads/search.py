"""Rank the heads by ablation loss, and greedily select a set to prune."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import batched
from statistics import fmean

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from ..client.params import AttentionParams
from ..client.sync_client import Client
from .pruning_file import Evidence
from .samples import Sample

MAX_CONSECUTIVE_REJECTIONS = 8  # the search ends once this many consecutive heads exceed the budget
CONCURRENCY = 8  # requests in flight, for the server to batch


@dataclass(frozen=True)
class LossScorer:
    client: Client
    samples: list[Sample]

    def compute_losses(self, ablations: Iterable[list[str]]) -> Iterator[float]:
        """Yield the mean loss per token with each list of heads ablated."""
        for group in batched(ablations, CONCURRENCY):
            requests = [
                AttentionParams(prompt=prompt, output=output, ablate=ablate)
                for ablate in group
                for prompt, output in self.samples
            ]
            results = self.client.attention_many(requests, concurrency=CONCURRENCY, heads=[], logprobs=0)
            for sample_results in batched(results, len(self.samples)):
                logprobs = (logprob for result in sample_results for logprob in result.logprobs or ())
                yield -fmean(logprob for logprob in logprobs if logprob is not None)  # unpredicted tokens have none


def select_prunable_heads(scorer: LossScorer, names: list[str], budget: float) -> tuple[list[str], Evidence]:
    """Ablate each head alone, then add heads to the pruned set in ascending order of loss increase.

    Heads are redundant, so increases are not additive: a head is added only if the whole set stays within `budget`.
    """
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        (base_loss,) = scorer.compute_losses([[]])
        losses = progress.track(scorer.compute_losses([name] for name in names), len(names), description="Ranking")
        increases = {name: loss - base_loss for name, loss in zip(names, losses, strict=True)}
        ranking = sorted(names, key=increases.__getitem__)

        pruned_heads: list[str] = []
        pruned_loss, rejection_count = base_loss, 0
        candidates = [name for name in ranking if increases[name] <= budget]
        for name in progress.track(candidates, description="Selecting"):
            (candidate_loss,) = scorer.compute_losses([[*pruned_heads, name]])
            if candidate_loss - base_loss <= budget:
                pruned_heads.append(name)
                pruned_loss, rejection_count = candidate_loss, 0
            elif (rejection_count := rejection_count + 1) == MAX_CONSECUTIVE_REJECTIONS:
                break
    evidence = Evidence(
        tokens=sum(sample.token_count for sample in scorer.samples),
        budget=budget,
        loss=base_loss,
        pruned_loss=pruned_loss,
        rises={name: increases[name] for name in reversed(ranking)},
    )
    return sorted(pruned_heads, key=names.index), evidence

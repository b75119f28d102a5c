"""Tables in Markdown on standard output, and progress on standard error."""

import sys
from collections.abc import Iterable, Sequence
from statistics import median

from rich import box
from rich.console import Console
from rich.table import Table

from .results import RunResult, compute_percentile_ms

PERCENTILES = (50, 90, 99)
LATENCY_COLUMNS = ["first token ms, p50 / p90 / p99", "between tokens ms, p50 / p90 / p99"]


def print_progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def print_table(title: str, columns: Sequence[str], table_rows: Iterable[Sequence[str]]) -> None:
    table = Table(*columns, box=box.MARKDOWN)
    for cells in table_rows:
        table.add_row(*cells)
    console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 250)
    console.print(title, table)


def format_latencies(results: Sequence[RunResult]) -> list[str]:
    first_token_seconds = [seconds for result in results for seconds in result.first_token_seconds]
    inter_token_seconds = [seconds for result in results for seconds in result.inter_token_seconds]
    return [
        " / ".join(f"{compute_percentile_ms(times, percent):,.1f}" for percent in PERCENTILES)
        for times in (first_token_seconds, inter_token_seconds)
    ]


def format_median(values: Sequence[float]) -> str:
    """Format the median and, for several values, half their range as a percentage of it."""
    median_value = median(values)
    return f"{median_value:,.{1 if median_value >= 1 else 2}f}" + (
        f" ±{(max(values) - min(values)) / 2 / median_value:.0%}" if len(values) > 1 else ""
    )


def format_ratio(values: Sequence[float], baseline: Sequence[float]) -> str:
    return f"{median(values) / median(baseline):.2f}x"

"""The ranking, as a table for the terminal."""

from itertools import islice

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from .pruning_file import Evidence


def print_report(pruned_heads: list[str], evidence: Evidence, layer_names: list[str], head_count: int) -> None:
    def format_cell(name: str) -> Text:
        increase = evidence.rises[name]
        style = "green" if name in pruned_heads else "bold red" if increase > evidence.budget else ""
        return Text(f"{round(increase * 1000)}{'*' if name in pruned_heads else ' '}", style)

    table = Table("layer", box=None, padding=(0, 0, 0, 1))
    for head in range(head_count):
        table.add_column(f".{head} ", justify="right")
    for layer in layer_names:
        table.add_row(layer, *(format_cell(f"{layer}.{head}") for head in range(head_count)))
    typer.echo("Loss increase with each head ablated, in thousandths of a nat per token (* selected for pruning):")
    Console(width=8 * (head_count + 2)).print(table)  # the terminal's width could truncate digits
    largest = ", ".join(f"{name} ({increase:+.3f})" for name, increase in islice(evidence.rises.items(), 5))
    typer.echo(f"Largest increases: {largest}")
    typer.echo(
        f"Pruning {len(pruned_heads)} of {len(evidence.rises)} heads changes the loss on {evidence.tokens} tokens "
        f"from {evidence.loss:.3f} to {evidence.pruned_loss:.3f}, within the budget of {evidence.budget:g}."
    )

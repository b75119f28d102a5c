"""Workload definitions: client counts, token counts and sampling parameters."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from .errors import LoadTestError

JsonObject = dict[str, Any]
SAMPLING: JsonObject = {"temperature": 0.8, "top_p": 0.95, "top_k": 40, "ignore_eos": True}


@dataclass(frozen=True)
class Workload:
    name: str
    client_count: int
    request_count: int
    prompt_length: int
    output_length: int
    extra_fields: JsonObject = field(default_factory=dict)  # request fields that override SAMPLING

    @property
    def request_fields(self) -> JsonObject:
        return SAMPLING | {"max_tokens": self.output_length} | self.extra_fields

    def override_sizes(
        self, client_count: int | None, request_count: int | None, prompt_length: int | None, output_length: int | None
    ) -> "Workload":
        if not (client_count or request_count or prompt_length or output_length):
            return self
        sizes = (
            client_count or self.client_count,
            request_count or self.request_count,
            prompt_length or self.prompt_length,
            output_length or self.output_length,
        )
        return Workload("x".join(map(str, sizes)), *sizes)

    def fit_to_context(self, max_model_len: int) -> Self:
        """Truncate the prompt to fit `max_model_len`, and add the new length to the name."""
        max_prompt_length = max_model_len - self.output_length - 1
        if self.prompt_length <= max_prompt_length:
            return self
        return replace(self, name=f"{self.name} (truncated to {max_prompt_length})", prompt_length=max_prompt_length)

    def create_warm_up(self) -> Self:
        """Return a short workload with the same batch shapes."""
        return replace(
            self,
            request_count=min(self.client_count, 16),
            prompt_length=min(self.prompt_length, 512),
            output_length=min(self.output_length, 4),
        )


STANDARD_WORKLOADS = {
    "single": Workload("single", client_count=1, request_count=3, prompt_length=32, output_length=128),
    "busy": Workload("busy", client_count=16, request_count=32, prompt_length=128, output_length=128),
    "long": Workload("long", client_count=1, request_count=2, prompt_length=2000, output_length=16),
}


def select_cases[Case](cases: Mapping[str, Case], names: Sequence[str] | None) -> list[Case]:
    """Return the named cases, or all cases if `names` is empty."""
    if unknown_names := set(names or ()) - set(cases):
        raise LoadTestError(f"unknown case {min(unknown_names)!r}: choose from {', '.join(cases)}")
    return [cases[name] for name in names or cases]


def parse_workload(name: str) -> Workload:
    if name in STANDARD_WORKLOADS:
        return STANDARD_WORKLOADS[name]
    if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){3}", name):
        raise LoadTestError(
            f"unknown workload {name!r}: use {', '.join(STANDARD_WORKLOADS)}, or CLIENTSxREQUESTSxPROMPTxOUTPUT"
        )
    client_count, request_count, prompt_length, output_length = map(int, name.split("x"))
    return Workload(name, client_count, request_count, prompt_length, output_length)

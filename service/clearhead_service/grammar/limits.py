"""Limit checks. Each raises ValueError with a cause that the compiler reports to the client."""

MAX_ANALYSIS_STEPS = 32768  # references make the work of an analysis exponential in the size of a schema


def check_limit(quantity: str, total: int, limit: int) -> None:
    if total > limit:
        raise ValueError(f"{quantity} add up to {total}, and the limit is {limit}")


class StepCounter:
    def __init__(self) -> None:
        self.step_count = 0

    def add_steps(self, count: int = 1) -> None:
        self.step_count += count
        if self.step_count > MAX_ANALYSIS_STEPS:
            raise ValueError(f"its references and unions expand to more than {MAX_ANALYSIS_STEPS} subschemas")

"""Stop strings in a stream of text."""

from collections.abc import Sequence


class StopStringMatcher:
    def __init__(self, stop_strings: Sequence[str]) -> None:
        self.stop_strings = [stop for stop in stop_strings if stop]
        self.pending_text = ""  # a suffix of the text that is a prefix of a stop string
        self.has_matched = False

    def process_text(self, text: str) -> str:
        """Append `text`, and return the new text that is known to precede every stop string."""
        if not self.stop_strings:
            return text
        text = self.pending_text + text
        if match_indices := [index for stop in self.stop_strings if (index := text.find(stop)) >= 0]:
            self.has_matched, self.pending_text = True, ""
            return text[: min(match_indices)]
        starts = (
            index for index in range(len(text)) if any(stop.startswith(text[index:]) for stop in self.stop_strings)
        )
        pending_start = next(starts, len(text))
        self.pending_text = text[pending_start:]
        return text[:pending_start]

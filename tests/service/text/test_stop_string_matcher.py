"""Incremental matching of stop strings, tested against `str.index` on the full text."""

from hypothesis import given
from hypothesis import strategies as st

from clearhead_service.text.stop_strings import StopStringMatcher


@given(st.lists(st.text("abc", max_size=3)), st.lists(st.text("abc", max_size=4), max_size=3))
def test_matcher_emits_the_text_before_the_first_stop_string(deltas, stops):
    matcher, emitted, text = StopStringMatcher(stops), "", ""
    for delta in deltas:
        emitted, text = emitted + matcher.process_text(delta), text + delta
        if match_offsets := [text.index(stop) for stop in stops if stop and stop in text]:
            assert (matcher.has_matched, emitted + matcher.pending_text) == (True, text[: min(match_offsets)])
            return
        assert (matcher.has_matched, emitted + matcher.pending_text) == (False, text)
        assert not matcher.pending_text or any(stop.startswith(matcher.pending_text) for stop in stops)

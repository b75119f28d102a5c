"""Token constraints, against transformers' logits processors."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.generation import logits_process

from clearhead_model.params import SamplingParams
from clearhead_model.runner.penalties import BANNED_LOGIT, apply_penalties
from clearhead_model.runner.sampler import Sampler

START, EOS, BOS, VOCAB_SIZE = 0, 1, 2, 6
TOKEN_IDS = st.integers(BOS, VOCAB_SIZE - 1)


@settings(max_examples=60)
@given(
    output=st.lists(TOKEN_IDS, min_size=1, max_size=12),
    words=st.lists(st.lists(TOKEN_IDS, min_size=1, max_size=3), min_size=1, max_size=3),
    ngram_size=st.integers(1, 4),
    min_tokens=st.integers(0, 5),
)
def test_legal_tokens_equal_those_of_transformers(output, words, ngram_size, min_tokens):
    params = SamplingParams(
        min_tokens=min_tokens,
        eos_token_ids=frozenset({EOS}),
        forced_bos_token_id=BOS,
        forced_eos_token_id=EOS,
        forced_eos_index=len(output) - 1,
        no_repeat_ngram_size=ngram_size,
        bad_words_ids=tuple(map(tuple, words)),
    )
    reference = logits_process.LogitsProcessorList(
        [
            logits_process.NoRepeatNGramLogitsProcessor(ngram_size),
            logits_process.NoBadWordsLogitsProcessor(words, EOS),
            logits_process.MinNewTokensLengthLogitsProcessor(1, min_tokens, EOS),
            logits_process.ForcedBOSTokenLogitsProcessor(BOS),
            logits_process.ForcedEOSTokenLogitsProcessor(1 + len(output), EOS),
        ]
    )
    sampler = Sampler(params, [START], VOCAB_SIZE, None)
    for index, token_id in enumerate(output):
        logits = torch.ones(2, VOCAB_SIZE)
        apply_penalties(logits, {1: sampler})
        expected = reference(torch.tensor([[START, *output[:index]]]), torch.ones(1, VOCAB_SIZE))[0]
        assert logits[1].where(logits[1] > BANNED_LOGIT, -torch.inf).equal(expected)
        assert logits[1].isfinite().any()
        assert (logits[0] == 1).all()
        sampler.accept_token(token_id)


def test_request_without_constraints_adjusts_no_logits():
    assert not Sampler(SamplingParams(eos_token_ids=frozenset({EOS})), [START], VOCAB_SIZE, None).adjusts_logits

"""Estimate the work of a step before it runs. A cost is in seconds at the backend's nominal `Throughput`."""

from typing import NamedTuple

from clearhead_model.backends.base import Throughput
from clearhead_model.capture.plan import GenerationCapture
from clearhead_model.config import PAGE_SIZE, ModelConfig
from clearhead_model.interventions import Interventions

from .request_state import RequestState
from .source_state import SourceState

STEP_COST, MIN_STEP_COST = 0.4, 0.1  # the budget of one step, and the least that it is reduced to
ROW_ALIGNMENT = 16  # prompts are cut at multiples of this, or between blocks
SAMPLING_PASSES = 3  # over a row of logits, to sample from it or to score it
COLLECTOR_COST = 2e-4  # of the host's work for one generated token's attention row
PENALTY_COST = 2e-8  # per token ID with a penalty or a bias, in each step
SAMPLER_COST = 2e-7  # per such token ID, to create the sampler


class PrefillChunk(NamedTuple):
    row_count: int
    block_count: int  # of the request's `PromptCapture`
    cost: float
    is_last: bool  # of the source, or of the prompt


def count_adjusted_tokens(state: RequestState) -> int:
    params = state.request.sampling_params
    prompt_count = len(state.token_ids) if params.has_penalties or params.no_repeat_ngram_size else 0
    return len(params.logit_bias) + len(params.bad_words_ids) + prompt_count


def estimate_key_count(interventions: Interventions, key_count: float, direction_count: int) -> float:
    """Return how many of `key_count` keys a row reads. Bidirectional attention has a `direction_count` of 2."""
    if interventions.window:
        key_count = min(key_count, direction_count * interventions.window + interventions.sinks)
    if pattern := interventions.pattern:  # the band, and one block of each period, in whole pages
        period_length = pattern.period * pattern.block_size
        periodic_count = key_count / period_length * (pattern.block_size + PAGE_SIZE)
        key_count = min(key_count, direction_count * period_length + periodic_count + interventions.sinks)
    return key_count


class CostModel:
    def __init__(self, config: ModelConfig, throughput: Throughput) -> None:
        values_per_head = 2 * config.num_hidden_layers * config.head_dim  # of one token's keys and values
        self.value_cost = 1 / throughput.elementwise_ops
        self.weight_read_cost = config.layer_weight_count / throughput.kv_cache_values  # of every step, however small
        self.row_cost = config.count_row_weights("decoder") / throughput.multiply_adds
        self.source_row_cost = config.count_row_weights("encoder") / throughput.multiply_adds
        self.logits_cost = config.vocab_size * (
            config.hidden_size / throughput.multiply_adds + SAMPLING_PASSES * self.value_cost
        )
        self.key_cost = values_per_head * config.num_attention_heads / throughput.multiply_adds
        self.source_key_cost = self.key_cost * config.count_layers("encoder") / config.num_hidden_layers
        # A prompt's rows share each key that is read from memory. A decode row reads all of its keys for itself.
        self.decode_key_cost = self.key_cost + values_per_head * config.num_key_value_heads / throughput.kv_cache_values

    def update_decode_costs(self, state: RequestState, mask_seconds: float) -> None:
        """A decode step of `state` costs `decode_cost + num_computed_tokens * decode_key_cost`."""
        request, params = state.request, state.request.sampling_params
        state.decode_cost = self.row_cost + self.logits_cost * (1 + (request.logprobs is not None))
        state.decode_cost += mask_seconds + PENALTY_COST * len(params.logit_bias)
        state.decode_cost += len(request.source) * self.decode_key_cost  # cross-attention
        state.decode_key_cost = self.decode_key_cost + PENALTY_COST * params.has_penalties
        if isinstance(request.capture, GenerationCapture):
            key_cost = request.capture.values_per_key * self.value_cost
            # A row is padded to whole pages, and each head has a fixed cost of about two more.
            state.decode_cost += COLLECTOR_COST + 3 * PAGE_SIZE * key_cost
            if request.capture.head_table.kind == "cross":
                state.decode_cost += len(request.source) * key_cost
            else:
                state.decode_key_cost += key_cost

    def update_prefill_steps(self, state: RequestState) -> None:
        """Estimate the steps before the request's next token, if it gets half of each."""
        cost = 0.0
        if source := state.pending_source:
            cost += self._estimate_source(source) + self._estimate_blocks(source)
        if state.token_ids and not state.is_prefilled:
            cost += self._estimate_rows(state, state.num_computed_tokens, len(state.token_ids))
            cost += self._estimate_blocks(state)
        state.prefill_steps = cost / (STEP_COST / 2)

    def plan_source_chunk(self, source: SourceState, max_cost: float) -> PrefillChunk:
        """Return the whole source, whatever its cost.

        Each step that reads blocks repeats the forward pass. So beyond `max_cost` too, it reads blocks that cost at
        least as much as the pass: repetition then takes at most half of the time.
        """
        cost = forward_cost = self._estimate_source(source)
        blocks, block_count = source.blocks[source.num_read_blocks :], 0
        for block in blocks:
            block_cost = block.value_count * self.value_cost
            if cost >= 2 * forward_cost and cost + block_cost > max_cost:
                break
            cost, block_count = cost + block_cost, block_count + 1
        return PrefillChunk(source.length, block_count, cost, is_last=block_count == len(blocks))

    def plan_chunk(self, state: RequestState, max_row_count: int, max_cost: float) -> PrefillChunk:
        """Return the longest next chunk within the limits. Its first block or first rows may exceed `max_cost`."""
        start, length, blocks = state.num_computed_tokens, len(state.token_ids), state.blocks[state.num_read_blocks :]
        cost = self._estimate_rows(state, start, length)
        if not blocks and length - start <= max_row_count and cost <= max_cost:
            return PrefillChunk(length - start, 0, cost, is_last=True)
        stop, block_count, cost = start, 0, 0.0
        while (block := blocks[block_count] if block_count < len(blocks) else None) or stop < length:
            if block and block.start <= stop:
                next_stop, next_block_count = max(stop, block.stop), block_count + 1
                added_cost = block.value_count * self.value_cost
            else:
                next_stop = min(stop - stop % ROW_ALIGNMENT + ROW_ALIGNMENT, block.start if block else length)
                next_block_count, added_cost = block_count, 0.0
            added_cost += self._estimate_rows(state, stop, next_stop)
            if next_stop - start > max_row_count or (cost and cost + added_cost > max_cost):
                return PrefillChunk(stop - start, block_count, cost, is_last=False)
            stop, block_count, cost = next_stop, next_block_count, cost + added_cost
        return PrefillChunk(stop - start, block_count, cost, is_last=True)

    def _estimate_blocks(self, state: RequestState | SourceState) -> float:
        return self.value_cost * sum(block.value_count for block in state.blocks[state.num_read_blocks :])

    def _estimate_source(self, source: SourceState) -> float:
        key_count = estimate_key_count(source.request.interventions, source.length, direction_count=2)
        cost = source.length * (self.source_row_cost + key_count * self.source_key_cost)
        return cost + len(source.request.mask_positions) * self.logits_cost

    def _estimate_rows(self, state: RequestState, start: int, stop: int) -> float:
        request = state.request
        mean_key_count = estimate_key_count(request.interventions, (start + stop) / 2, direction_count=1)
        mean_key_count += len(request.source)  # cross-attention
        cost = (stop - start) * (self.row_cost + mean_key_count * self.key_cost)
        if request.scores_prompt:
            cost += max(0, min(stop, len(request.prompt)) - max(start, state.num_scored_tokens)) * self.logits_cost
        if request.task == "generate" and stop == len(state.token_ids):
            cost += state.decode_cost + stop * state.decode_key_cost - self.row_cost
            cost += SAMPLER_COST * count_adjusted_tokens(state)
        return cost

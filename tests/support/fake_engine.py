"""The engine's core on a fake model, whose outputs depend on every value in the KV cache."""

from dataclasses import dataclass, field, replace
from types import SimpleNamespace

from clearhead_model.backends.base import Capacity, Throughput
from clearhead_model.capture.blocks import Block
from clearhead_model.capture.plan import GenerationCapture, PromptCapture
from clearhead_model.config import PAGE_SIZE, ModelConfig
from clearhead_model.params import SamplingParams
from clearhead_model.runner.input_batch import SourceChunk
from clearhead_model.runner.io import PendingOutput
from clearhead_service.engine.core import EngineCore
from clearhead_service.engine.cost import STEP_COST
from clearhead_service.engine.request import EngineRequest
from clearhead_service.metrics import Metrics

LAYER_COUNT, VOCAB_SIZE, STOP_TOKEN_ID = 2, 97, 0
STEP_VALUES = 10_000  # of blocks, that fill a step
DECODER = ModelConfig(
    num_hidden_layers=LAYER_COUNT,
    hidden_size=1,
    intermediate_size=998,
    num_attention_heads=1,
    num_key_value_heads=1,
    head_dim=1,
    vocab_size=1,
    max_model_len=1 << 20,
    norm_eps=0,
    activation="relu",
    is_gated=False,
    uses_layer_norm=False,
    tie_word_embeddings=False,
    attention_scales=(),
    sliding_windows=(),
)
ENCODER = replace(DECODER, architecture="encoder")
ENCODER_DECODER = replace(DECODER, architecture="encoder-decoder", num_encoder_layers=LAYER_COUNT + 1)


def compute_cache_value(interventions, state, token_id):
    """`state` is a hash of the values at all earlier positions."""
    return hash((state, token_id, interventions.window or 0, interventions.sinks, interventions.ablate))


def compute_source_states(interventions, source, pair_start):
    """As with bidirectional attention, each state depends on the whole source."""
    value = compute_cache_value(interventions, tuple(source), pair_start or 0)
    return [hash((value, position)) for position in range(len(source))]


def sample_token(state, seed):
    return hash((state, seed)) % VOCAB_SIZE


def create_generation_capture(values_per_key=0, kind="decoder"):
    return type("FakeCapture", (GenerationCapture,), {"values_per_key": values_per_key})(
        None, SimpleNamespace(kind=kind)
    )


def create_prompt_capture(ranges, layer_count=LAYER_COUNT, value_count=0, kind="decoder"):
    """Each of `ranges` is a block that reads the state at its last position."""
    blocks = [Block([], start, stop, value_count) for start, stop in ranges]
    return PromptCapture(None, SimpleNamespace(layer_count=layer_count, kind=kind), blocks, None)


def create_request(prompt, max_tokens, seed=0, stop_token_ids=frozenset(), **fields):
    captures_only = fields.get("capture") and not (fields.get("scores_prompt") or fields.get("mask_positions"))
    task = "generate" if max_tokens else "pool" if fields.get("pooling") else "capture" if captures_only else "score"
    params = SamplingParams(seed=seed, stop_token_ids=stop_token_ids)
    return EngineRequest(task, prompt, max_tokens, params, logprobs=0, **fields)


@dataclass
class Result:
    """A logprob or an attention row is represented by the state that it was computed from."""

    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    attention: list = field(default_factory=list)
    finish_reason: str | None = None
    pooled: int | None = None


def compute_expected_result(request):
    """Run `request` with no pages and no scheduler."""
    result, params = Result(finish_reason="length"), request.sampling_params
    source_states = compute_source_states(request.interventions, request.source, request.pair_start)
    state = hash(tuple(source_states))
    token_ids, states = list(request.prompt), []
    for token_id in token_ids:  # grows during the loop
        states.append(state := hash((state, compute_cache_value(request.interventions, state, token_id))))
        if request.max_tokens and len(states) >= len(request.prompt):
            result.token_ids.append(sampled := sample_token(state, params.seed))
            if sampled in params.stop_token_ids:
                result.finish_reason = "stop"
            elif len(result.token_ids) < request.max_tokens:
                token_ids.append(sampled)
    result.logprobs = states[len(request.prompt) - 1 :] if request.max_tokens else []
    result.prompt_logprobs = states[: len(request.prompt) - 1] if request.scores_prompt else []
    result.prompt_logprobs += [source_states[position] for position in request.mask_positions]
    result.pooled = sum(source_states) if request.pooling else None
    if request.capture:
        states = source_states if request.capture.head_table.kind == "encoder" else states
        result.attention = result.logprobs or [states[block.stop - 1] for block in request.capture.blocks]
    return result


class FakeRunner:
    """Like a device, it runs the steps in order, and resolves placeholders from the tokens that it sampled last."""

    def __init__(self, config, capacity, is_asynchronous, max_tokens_per_step):
        self.capacity, self.is_asynchronous, self.max_tokens_per_step = capacity, is_asynchronous, max_tokens_per_step
        self.model = SimpleNamespace(config=config)
        self.cache = [[[None] * PAGE_SIZE for _ in range(capacity.page_count)] for _ in range(LAYER_COUNT)]
        self.new_requests, self.block_states, self.previous_token_ids, self.steps = {}, {}, [], []

    def update_requests(self, step):
        for request in step.new_requests:
            assert request.request_id not in self.new_requests
            self.new_requests[request.request_id], self.block_states[request.request_id] = request, []
        for request_id in step.finished_request_ids:
            del self.new_requests[request_id], self.block_states[request_id]

    def start_step(self, requests):
        assert sum(len(request.chunk.token_ids) for request in requests) <= self.capacity.max_num_batched_tokens
        assert len(requests) <= self.capacity.max_num_seqs
        self.steps.append(requests)
        assert len({request.request_id for request in requests}) == len(requests)
        self.all_states = {
            request.request_id: self.run_encoder(request)
            for request in requests
            if isinstance(request.chunk, SourceChunk)
        }
        for request in requests:
            if not isinstance(chunk := request.chunk, SourceChunk):
                token_ids = [self.previous_token_ids[-1 - token] if token < 0 else token for token in chunk.token_ids]
                self.all_states[request.request_id] = self.run_decoder(request, token_ids, chunk.start)

    def run_encoder(self, scheduled):
        """Write the source's pages, which an early exit leaves invalid, and return the state at each position."""
        request, chunk = self.new_requests[scheduled.request_id], scheduled.chunk
        assert (chunk.start, chunk.token_ids) == (0, request.source)
        assert request.prompt or request.capture or request.layer_count == self.model.config.count_layers("encoder")
        states = compute_source_states(chunk.interventions, chunk.token_ids, chunk.pair_start)
        is_full_pass = request.prompt or request.pooling or scheduled.scored_positions
        for cache in self.cache:
            for position, state in enumerate(states):
                cache[chunk.page_table[position // PAGE_SIZE]][position % PAGE_SIZE] = state if is_full_pass else -1
        return states

    def run_decoder(self, scheduled, token_ids, start):
        """Write the cache, and return the state at each position in the request's last layer."""
        request, page_table = self.new_requests[scheduled.request_id], scheduled.chunk.page_table
        source_pages, source_length = scheduled.chunk.source or ((), 0)
        for layer, cache in enumerate(self.cache):
            source_values = [value for page_id in source_pages for value in cache[page_id]][:source_length]
            state, states = hash(tuple(source_values)), []
            for position in range(start + len(token_ids)):
                page = cache[page_table[position // PAGE_SIZE]]
                if position >= start:
                    value = compute_cache_value(request.interventions, state, token_ids[position - start])
                    page[position % PAGE_SIZE] = value if layer < request.layer_count else -1
                states.append(state := hash((state, page[position % PAGE_SIZE])))
            if layer < request.layer_count:
                last_layer_states = states
        return last_layer_states

    def finish_step(self):
        pending = PendingOutput()
        output = pending.output
        for scheduled in self.steps[-1]:
            request, chunk = self.new_requests[request_id := scheduled.request_id], scheduled.chunk
            states = self.all_states[request_id]
            assert min(scheduled.scored_positions, default=chunk.start) >= chunk.start
            if request.pooling:
                output.pooled[request_id] = sum(states)
            output.prompt_logprobs[request_id] = [states[position] for position in scheduled.scored_positions]
            if scheduled.max_token_count:
                output.token_ids[request_id], output.logprobs[request_id] = self.generate_tokens(scheduled, states[-1])
                output.attention[request_id] = output.logprobs[request_id] if request.capture else []
            for index in scheduled.block_indices:
                block, block_states = request.capture.blocks[index], self.block_states[request_id]
                assert index == len(block_states)
                assert isinstance(chunk, SourceChunk) == (request.capture.head_table.kind == "encoder")
                assert chunk.start <= block.start < block.stop <= chunk.stop
                block_states.append(states[block.stop - 1])
                if len(block_states) == len(request.capture.blocks):
                    output.attention[request_id] = block_states
        self.previous_token_ids = [token_ids[0] for token_ids in output.token_ids.values()]
        return pending

    def generate_tokens(self, scheduled, state):
        """Return from 1 to `max_token_count` tokens, as a runner that verifies drafts would, and their states."""
        request, chunk = self.new_requests[scheduled.request_id], scheduled.chunk
        token_ids, states = [sample_token(state, request.sampling_params.seed)], [state]
        for position in range(chunk.stop, chunk.stop + state % scheduled.max_token_count):
            states.append(self.run_decoder(scheduled, token_ids[-1:], position)[-1])
            token_ids.append(sample_token(states[-1], request.sampling_params.seed))
        return token_ids, states


class Call:
    """Requests that were submitted together, with a result for each."""

    def __init__(self, requests, states):
        self.requests, self.results = requests, [Result() for _ in requests]
        self.states, self.group = states, states[0].group

    @property
    def is_finished(self):
        return all(result.finish_reason for result in self.results)


class EngineHarness:
    """Checks each result as its request finishes. A step's budget covers `step_rows` rows that attend to no keys."""

    def __init__(
        self,
        page_count,
        max_num_batched_tokens=2 * PAGE_SIZE,
        retained_count=0,
        is_asynchronous=False,
        step_rows=1000,
        max_tokens_per_step=1,
        config=DECODER,
    ):
        products = step_rows * DECODER.layer_weight_count / STEP_COST
        throughput = Throughput(products, products, STEP_VALUES / STEP_COST)
        capacity = Capacity(page_count * PAGE_SIZE, page_count, max_num_batched_tokens, 1, throughput)
        self.runner = FakeRunner(config, capacity, is_asynchronous, max_tokens_per_step)
        self.core = EngineCore(self.runner, Metrics(), retained_count)
        self.scheduler, self.calls, self.steps = self.core.scheduler, {}, self.runner.steps
        self.next_request_id = 0

    def submit_requests(self, *requests):
        request_ids = range(self.next_request_id, self.next_request_id + len(requests))
        self.next_request_id = request_ids.stop
        self.scheduler.add_requests(request_ids.start, requests, arrival_time=0.0)
        self.calls[request_ids.start] = Call(
            requests, [self.scheduler.states[request_id] for request_id in request_ids]
        )
        return self.calls[request_ids.start]

    def list_scheduled(self, step, *calls):
        request_ids = {state.request_id for call in calls for state in call.states}
        return [request for request in step if request.request_id in request_ids]

    def count_rows(self, *calls):
        return sum(len(request.chunk.token_ids) for step in self.steps for request in self.list_scheduled(step, *calls))

    def count_source_chunks(self, *calls):
        scheduled = (request for step in self.steps for request in self.list_scheduled(step, *calls))
        return sum(isinstance(request.chunk, SourceChunk) for request in scheduled)

    def run_step(self):
        """Return whether there was work."""
        outputs = self.core.run_step()
        for group_id, output in outputs or ():
            assert output.error is None
            call = self.calls[group_id]
            result = call.results[output.request_index]
            for name in "token_ids", "logprobs", "prompt_logprobs", "attention":
                getattr(result, name).extend(getattr(output, name))
            if output.finish_reason:
                result.finish_reason, result.pooled = output.finish_reason, output.pooled
                assert result == compute_expected_result(call.requests[output.request_index])
        return outputs is not None

    def run_steps(self, step_count):
        for _ in range(step_count):
            self.run_step()

    def run_to_completion(self):
        for _ in range(10_000):
            if not self.run_step():
                assert not self.scheduler.states, "deadlock"
                assert not self.runner.new_requests, "the runner still holds the state of a finished request"
                return
        raise AssertionError("starvation")

"""Plan and run an `/attention` request."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np

from clearhead_model.capture.plan import PromptCapture, plan_prompt_capture
from clearhead_model.runner.io import TokenLogprobs

from ..engine.request import EngineOutput, EngineRequest
from ..errors import RequestError
from ..protocol.native import AttentionRequest
from ..protocol.native_responses import AttentionLayout, Usage
from .admission import AdmissionController, convert_engine_error
from .attention_input import tokenize_attention_input
from .context import RequestContext
from .inputs import InputProcessor
from .logprobs import format_logprobs
from .queries import AttentionQueryBuilder, get_map_names, select_heads
from .sequence import InputSequence
from .sizes import LABEL_BYTES, check_position_cost, check_value_count, estimate_encoding_bytes, estimate_logprob_bytes
from .spans import SpanTable

MAP_FIELDS = "rows", "predicting", "group_rows", "group_cols", "combine_heads", "top_cols", "stats"


@dataclass(frozen=True)
class PromptAttentionPlan:
    engine_request: EngineRequest
    layout: AttentionLayout
    response_bytes: int
    is_truncated: bool


def is_logprobs_only(body: AttentionRequest) -> bool:
    if body.heads != [] or body.logprobs is None:
        return False
    for name in MAP_FIELDS:
        if getattr(body, name) != AttentionRequest.model_fields[name].default:
            raise RequestError(f"{name} needs maps, but heads is empty: set heads, or omit {name}", name)
    return True


def create_engine_request(
    inputs: InputProcessor, tenant: int, body: AttentionRequest, sequence: InputSequence, capture: PromptCapture | None
) -> EngineRequest:
    token_ids, has_logprobs = sequence.tokens.ids, body.logprobs is not None
    source, prompt = token_ids[: sequence.source_length], token_ids[sequence.source_length :]
    if capture and capture.head_table.kind == "encoder" and not has_logprobs:
        prompt = []
    mask_positions = []
    if has_logprobs and not prompt:
        mask_id = inputs.tokenizer.mask_token_id
        mask_positions = [position for position, token_id in enumerate(source) if token_id == mask_id]
    return EngineRequest(
        task="score" if has_logprobs else "capture",
        prompt=prompt,
        interventions=inputs.create_interventions(body),
        logprobs=body.logprobs,
        scores_prompt=has_logprobs and bool(prompt),
        capture=capture,
        tenant=tenant,
        source=source,
        pair_start=sequence.prompt.pair_start,
        mask_positions=mask_positions,
    )


def plan_attention_request(inputs: InputProcessor, tenant: int, body: AttentionRequest) -> PromptAttentionPlan:
    config, limits, sequence = inputs.config, inputs.limits, tokenize_attention_input(inputs, body)
    tokens, token_count = sequence.tokens, len(sequence.tokens.ids)
    spans, labels = SpanTable(body.spans, sequence, token_count, "spans"), tokens.get_token_labels(inputs.tokenizer)
    layout = AttentionLayout(
        text=tokens.text,
        tokens=labels,
        token_ids=tokens.ids,
        offsets=tokens.offsets,
        heads=[],
        spans=spans.ranges,
        rows=[],
        cols=[],
    )
    capture, response_bytes = None, 3 * token_count * LABEL_BYTES
    if not is_logprobs_only(body):
        heads = select_heads(config, body)
        axes = sequence.get_axes(config.get_attention_kind(heads[0][0]), token_count)
        builder = AttentionQueryBuilder(body, inputs.tokenizer, spans, labels, axes, limits.row_positions)
        query, layout["rows"], layout["cols"] = builder.build_query(heads)
        layout["heads"], row_count, key_count = get_map_names(config, query), len(layout["rows"]), len(axes.columns)
        value_count = 0 if query.stats else check_value_count(limits, query, row_count, key_count, body.format, "heads")
        check_position_cost(config, query, key_count, "heads")
        capture = plan_prompt_capture(query, config)
        response_bytes += 4 * value_count + estimate_encoding_bytes(value_count)
        response_bytes += row_count * LABEL_BYTES + capture.estimate_working_bytes(key_count)
    request = create_engine_request(inputs, tenant, body, sequence, capture)
    response_bytes += estimate_logprob_bytes(len(request.prompt) + len(request.mask_positions), body.logprobs)
    return PromptAttentionPlan(request, layout, response_bytes, sequence.is_truncated)


def align_logprobs(plan: PromptAttentionPlan, outputs: Sequence[EngineOutput]) -> list[TokenLogprobs | None]:
    """Return an entry for each token. A decoder scores its tokens after the first, and an encoder its mask tokens."""
    request, token_count = plan.engine_request, len(plan.layout["token_ids"])
    positions = request.mask_positions or range(len(request.source) + 1, token_count)
    entries = dict(zip(positions, (entry for output in outputs for entry in output.prompt_logprobs), strict=True))
    return [entries.get(position) for position in range(token_count)]


async def run_attention_request(
    body: AttentionRequest, context: RequestContext, inputs: InputProcessor, admission: AdmissionController
) -> dict[str, Any]:
    """Return the response without its `model` field."""
    if isinstance(body.group_rows, list):  # each span can cover every token
        context.size *= len(body.group_rows)
    with admission.hold_queue_slots(context):
        create_plan = partial(plan_attention_request, inputs, context.tenant)
        (plan,) = await admission.admit_request(context, create_plan, [body], "heads")
    request = plan.engine_request
    context.usage = usage = Usage(prompt_tokens=len(plan.layout["token_ids"]), completion_tokens=0, cached_tokens=0)
    collector = admission.submit_requests(context, [request])
    outputs = await collector.read_outputs()
    while not (outputs[-1].finish_reason or outputs[-1].error):
        outputs += await collector.read_outputs()
    if error := outputs[-1].error:
        raise convert_engine_error(error)
    usage.cached_tokens = outputs[-1].num_cached_tokens

    response: dict[str, Any] = {**plan.layout}
    if body.truncate:
        response["truncated"] = plan.is_truncated
    if not isinstance(request.capture, PromptCapture):
        response["weights"] = np.zeros((0, 0, 0), np.float32)
    elif request.capture.query.stats:
        (response["stats"],) = (output.statistics for output in outputs if output.statistics)
    else:
        (attention,) = (attention for output in outputs for attention in output.attention)
        await context.run_in_worker(request.capture.fill_repeated_rows, attention)
        response |= attention.get_arrays()
    if request.logprobs is not None:
        response |= await context.run_in_worker(
            lambda: format_logprobs(inputs.tokenizer, align_logprobs(plan, outputs))
        )
    return response | {"usage": asdict(usage)}

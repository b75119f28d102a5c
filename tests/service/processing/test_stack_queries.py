"""Generated queries on every kind of head, tested against the same reduction of transformers' maps in NumPy."""

from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
import query_reference
from encoder_models import create_encoder_checkpoint
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from in_process import create_app_client, post_npz
from query_cases import draw_optional_fields, draw_reduction, draw_spans, draw_text, get_bounds, join_attention_chunks
from server_process import load_reference_tokenizer, post_json, post_stream
from stack_cases import run_reference

from clearhead_model.interventions import Interventions, SparsePattern

KINDS = [("bert", "encoder"), ("t5", "encoder"), ("t5", "decoder"), ("t5", "cross")]
PATTERNS = st.builds(SparsePattern, st.sampled_from(["strided", "axial"]), st.integers(1, 9), st.integers(1, 20))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The block size is reduced, so that even these models' maps are computed in several blocks."""
    with ExitStack() as stack:
        models = {}
        for family in "bert", "t5":
            directory = create_encoder_checkpoint(tmp_path_factory.mktemp(family), family)
            client = stack.enter_context(create_app_client(directory))
            llm, tokenizer = client.app.state.llm, load_reference_tokenizer(directory)
            llm.engine.core.runner.model.backend.attention_block_size = 1 << 14
            models[family] = SimpleNamespace(directory=directory, client=client, config=llm.config, tokenizer=tokenizer)
        yield models


def draw_interventions(draw, config):
    """Return the fields of a request, and the same for the reference."""
    heads = [(kind, index, 1) for kind, layers in config.attention_layers.items() for index in range(len(layers))]
    ablate = draw(st.lists(st.sampled_from(heads), max_size=2))
    window, pattern = draw(st.none() | st.integers(1, 70)), draw(st.none() | PATTERNS)
    sinks = draw(st.none() | st.integers(0, 9)) if window or pattern else None
    fields = {"ablate": ["{}.{}.{}".format(*head) for head in ablate], "window": window, "sinks": sinks}
    if pattern:
        period_name = "stride" if pattern.type == "strided" else "width"
        fields["pattern"] = {"type": pattern.type, period_name: pattern.period, "block_size": pattern.block_size}
    head_ids = frozenset((config.attention_layers[kind][index], head) for kind, index, head in ablate)
    return fields, Interventions(head_ids, window, 4 if sinks is None else sinks, pattern)


def list_word_ids(encoding, segment):
    """Each token that the tokenizer added is a word."""
    pairs = zip(encoding.sequence_ids(), encoding.word_ids(), strict=True)
    return [(segment, index) if word is None else (segment, part, word) for index, (part, word) in enumerate(pairs)]


def create_case(model, kind, source, prompt, interventions, pair_start=None):
    """Return transformers' maps of `kind`, placed in square maps over the source and the decoder's `prompt`."""
    case = SimpleNamespace(
        get_token_ids={"encoder": source, "decoder": prompt}.get,
        interventions=interventions,
        pair_start=pair_start,
        source_length=len(source),
    )
    token_count, head_count = len(source + prompt), model.config.num_attention_heads
    source_range, prompt_range = range(len(source)), range(len(source), token_count)
    rows, keys = (
        source_range if kind == "encoder" else prompt_range,
        prompt_range if kind == "decoder" else source_range,
    )
    maps = run_reference(model.directory, model.config, case)[kind].unflatten(0, (-1, head_count)).numpy()
    maps = np.pad(maps, [(0, 0), (0, 0), *((axis.start, token_count - axis.stop) for axis in (rows, keys))])
    prefix = f"{kind}." if prompt else ""
    return SimpleNamespace(
        maps=maps, visible=maps.any(1), rows=rows, keys=keys, token_ids=source + prompt, prefix=prefix
    )


def draw_case(draw, model, kind):
    """Return a request without query fields, and its reference."""
    body, interventions = draw_interventions(draw, model.config)
    body["prompt"], second_text = draw_text(draw, [6, 140, 300]).strip(), draw_text(draw, [6, 150]).strip()
    if model.config.architecture == "encoder":
        body["text_pair"], encoding = second_text, model.tokenizer(body["prompt"], second_text)
        pair_start = encoding.token_type_ids.index(1)
        case = create_case(model, kind, encoding.input_ids, [], interventions, pair_start)
        case.word_ids = list_word_ids(encoding, 0)
        case.spans = {"prompt": (0, len(case.token_ids)), "pair": (pair_start, len(case.token_ids) - 1)}
    else:
        body["output"], source, target = second_text, model.tokenizer(body["prompt"]), model.tokenizer(second_text)
        case = create_case(model, kind, source.input_ids, [0, *target.input_ids], interventions)
        case.word_ids = [*list_word_ids(source, 0), "start", *list_word_ids(target, 1)]
        case.spans = {"prompt": (0, len(source.input_ids)), "output": (len(source.input_ids) + 1, len(case.token_ids))}
    named_spans = draw_spans(draw, len(case.token_ids))
    case.spans |= named_spans
    return body | {"spans": {name: {"tokens": pair} for name, pair in named_spans.items()}}, case


def draw_heads(draw, case):
    layers, heads = (st.sampled_from([*range(count), "*"]) for count in case.maps.shape[:2])
    return draw(st.lists(st.builds("{}.{}".format, layers, heads), min_size=1, max_size=3))


def draw_query(draw, case, kind):
    """The names in `heads` lack their kind."""
    names = st.lists(st.sampled_from(list(case.spans)), min_size=1, max_size=3)
    positions = st.sampled_from([*case.rows, *(row - len(case.token_ids) for row in case.rows)])
    return draw_optional_fields(
        draw,
        rows=st.sampled_from(["all", "last", *case.spans]) | st.lists(positions, min_size=1),
        predicting=st.just(kind != "encoder"),
        group_rows=st.sampled_from(["token", "word", "all"]) | st.integers(1, 70) | names,
        group_cols=st.sampled_from(["token", "word"]) | st.integers(1, 70) | names,
    ) | {"heads": draw_heads(draw, case)}


def add_kind(query, case):
    return query | {"heads": [case.prefix + name for name in query["heads"]]}


def list_row_groups(query, case):
    rows, grouping = query.get("rows", "all"), query.get("group_rows", "token")
    valid_rows = case.rows[1:] if query.get("predicting") else case.rows
    if isinstance(grouping, list):
        return [[row for row in range(*case.spans[name]) if row in valid_rows] for name in grouping]
    if isinstance(rows, str):
        rows = {"all": case.rows, "last": case.rows[-1:]}.get(rows) or range(*case.spans[rows])
    positions = [position for row in rows if (position := row % len(case.token_ids)) in valid_rows]
    return query_reference.group_positions(positions, grouping, case.word_ids)


def list_column_groups(query, case):
    if not isinstance(grouping := query.get("group_cols", "token"), list):
        return query_reference.group_positions(list(case.keys), grouping, case.word_ids)
    groups = [[key for key in range(*case.spans[name]) if key in case.keys] for name in grouping]
    return [*groups, sorted(set(case.keys).difference(*groups))]


def assert_maps(response, query, case):
    row_groups, column_groups = list_row_groups(query, case), list_column_groups(query, case)
    names, weights, visible = query_reference.reduce_maps(query, case, row_groups, column_groups)
    query_reference.assert_weights(response, weights, visible, query.get("top_cols"))
    assert response["heads"] == [case.prefix + name if "." in name else name for name in names]
    assert response["token_ids"] == case.token_ids
    assert response["spans"] == {name: list(pair) for name, pair in case.spans.items()}
    assert get_bounds(response["rows"]) == [(min(group), max(group) + 1) for group in row_groups]
    if isinstance(query.get("group_cols"), list):
        column_groups[-1] = []  # "other" has no range
    assert [list(range(*bounds)) for bounds in get_bounds(response["cols"])] == column_groups


@pytest.mark.parametrize(("family", "kind"), KINDS)
@settings(max_examples=20)
@given(data=st.data())
def test_weights_equal_the_reduction_of_eager_maps(models, family, kind, data):
    model = models[family]
    body, case = draw_case(data.draw, model, kind)
    query = draw_query(data.draw, case, kind)
    query |= draw_reduction(data.draw, query, *case.maps.shape[:2])
    if (row_groups := list_row_groups(query, case)) and all(row_groups):
        assert_maps(post_npz(model.client, **body, **add_kind(query, case)), query, case)
    else:
        response = model.client.post("/attention", json=body | add_kind(query, case))
        assert response.status_code == 400
        assert response.json()["error"]["param"] in ("rows", "group_rows")


@pytest.mark.parametrize(("family", "kind"), KINDS)
@settings(max_examples=6)
@given(data=st.data())
def test_stats_equal_their_definitions(models, family, kind, data):
    body, case = draw_case(data.draw, models[family], kind)
    query = draw_query(data.draw, case, kind)
    assume((row_groups := list_row_groups(query, case)) and all(row_groups))
    positions = [position - query.get("predicting", 0) for group in row_groups for position in group]
    positions = set(positions) if isinstance(query.get("group_rows"), list) else positions
    response = post_json(models[family].client, "/attention", **body, **add_kind(query, case), stats=True)
    heads = query_reference.expand_heads(query["heads"], *case.maps.shape[:2])
    expected = [
        query_reference.compute_statistics(case.maps[head], positions, case.token_ids, case.keys) for head in heads
    ]
    for name in query_reference.STATS:
        assert response["stats"][name] == pytest.approx([stats[name] for stats in expected], abs=1e-4), name


@pytest.mark.parametrize("kind", ["cross", "decoder"])
@settings(max_examples=10)
@given(data=st.data())
def test_generated_rows_equal_the_predicting_rows_of_the_output(models, kind, data):
    draw, model = data.draw, models["t5"]
    fields, interventions = draw_interventions(draw, model.config)
    source = model.tokenizer.encode(draw_text(draw, [6, 300]))
    body = fields | {"prompt": source, "max_tokens": draw(st.sampled_from([1, 5, 12])), "ignore_eos": True}
    output = post_json(model.client, "/generate", **body)["token_ids"]
    case = create_case(model, kind, source, [0, *output], interventions)
    named_spans, case.word_ids = draw_spans(draw, len(case.token_ids)), None
    case.spans = {"prompt": (0, len(source)), "output": (len(source) + 1, len(case.token_ids))} | named_spans
    query = draw_optional_fields(draw, group_cols=st.lists(st.sampled_from(list(case.spans)), min_size=1, max_size=3))
    query |= {"heads": draw_heads(draw, case), "spans": {name: {"tokens": pair} for name, pair in named_spans.items()}}
    query |= draw_reduction(draw, query, *case.maps.shape[:2])

    unstreamed = post_json(model.client, "/generate", **body, attention=add_kind(query, case))["attention"]
    events = post_stream(model.client, "/generate", **body, attention=add_kind(query, case))
    query |= {"rows": "output", "predicting": True}
    expected = post_json(model.client, "/attention", prompt=source, output=output, **fields, **add_kind(query, case))
    for response in unstreamed, join_attention_chunks([event["attention"] for event in events]):
        assert_maps(response, query, case)
        for name in set(unstreamed) - {"weights", "indices"}:
            assert response[name] == expected[name], name

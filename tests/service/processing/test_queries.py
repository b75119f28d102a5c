"""Generated attention queries, tested against the same reduction of transformers' maps in NumPy."""

from itertools import pairwise

import numpy as np
import pytest
import query_reference
from eager_reference import run_eager
from hypothesis import given, settings
from hypothesis import strategies as st
from in_process import BACKENDS, create_app_client, post_npz
from query_cases import draw_optional_fields, draw_reduction, draw_spans, draw_text, get_bounds, join_attention_chunks
from server_process import load_reference, post_json, post_stream
from tiny_models import EOS, create_tiny_checkpoint

pytestmark = pytest.mark.slow

LAYER_COUNT, HEAD_COUNT = 3, 4
HEAD_NAMES = st.builds(
    "{}.{}".format, st.sampled_from([*range(LAYER_COUNT), "*"]), st.sampled_from([*range(HEAD_COUNT), "*"])
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The upper layers have a sliding window, so the attention mask differs between heads."""
    sliding_window_config = {"use_sliding_window": True, "sliding_window": 90, "max_window_layers": 1}
    return create_tiny_checkpoint(
        tmp_path_factory.mktemp("queries"), "qwen3", num_hidden_layers=LAYER_COUNT, **sliding_window_config
    )


@pytest.fixture(scope="module", params=BACKENDS)
def client(request, model):
    """The block size is reduced, so that even this model's maps are computed in several blocks."""
    with create_app_client(model, kernels=request.param) as client:
        client.app.state.llm.engine.core.runner.model.backend.attention_block_size = 1 << 15
        yield client


def draw_interventions(draw):
    interventions = draw_optional_fields(draw, ablate=st.lists(HEAD_NAMES, max_size=2), window=st.integers(1, 140))
    return interventions | (draw_optional_fields(draw, sinks=st.integers(0, 70)) if "window" in interventions else {})


def run_reference(model, token_ids, interventions):
    ablate = [
        f"{layer}.{head}"
        for layer, head in query_reference.expand_heads(interventions.get("ablate", []), LAYER_COUNT, HEAD_COUNT)
    ]
    return run_eager(model, token_ids, **interventions | {"ablate": ablate})


def draw_case(draw, model):
    """Return a query with its token IDs, spans, word IDs and reference output. Long prompts need chunked prefill."""
    tokenizer = load_reference(model)[0]
    texts = {"prompt": draw_text(draw, [6, 140, 450, 1400]), "output": draw_text(draw, [1, 30, 200])}
    prompt, output = map(tokenizer, texts.values())
    token_ids = prompt["input_ids"] + output["input_ids"]
    word_ids = prompt.word_ids() + [len(token_ids) + word for word in output.word_ids()]
    named_spans, interventions = draw_spans(draw, len(token_ids)), draw_interventions(draw)
    spans = named_spans | {
        "prompt": (0, len(prompt["input_ids"])),
        "output": (len(prompt["input_ids"]), len(token_ids)),
    }
    names = st.lists(st.sampled_from(list(spans)), min_size=1, max_size=4)
    query = draw_optional_fields(
        draw,
        heads=st.lists(HEAD_NAMES, min_size=1, max_size=4),
        rows=st.sampled_from(["all", "last", *spans])
        | st.lists(st.integers(-len(token_ids), len(token_ids) - 1), min_size=1),
        predicting=st.just(True),
        group_rows=st.sampled_from(["token", "word", "all"]) | st.integers(1, 70) | names,
        group_cols=st.sampled_from(["token", "word"]) | st.integers(1, 70) | names,
    )
    query |= texts | interventions | {"spans": {name: {"tokens": pair} for name, pair in named_spans.items()}}
    return query, token_ids, spans, word_ids, run_reference(model, token_ids, interventions)


def get_offsets(model, prompt, output):
    """Return transformers' character range of each token in `prompt + output`."""
    prompt_offsets, output_offsets = load_reference(model)[0](
        [prompt, output], return_offsets_mapping=True
    ).offset_mapping
    return prompt_offsets + [(len(prompt) + start, len(prompt) + stop) for start, stop in output_offsets]


def check_empty_rows_rejected(client, query, row_groups):
    """Return whether `row_groups` or one of its groups is empty, and assert that such a query is rejected."""
    if row_groups and all(row_groups):
        return False
    response = client.post("/attention", json=query)
    assert response.status_code == 400
    assert response.json()["error"]["param"] in ("rows", "group_rows")
    assert "empty" in response.json()["error"]["message"]
    return True


@pytest.mark.slow
@settings(max_examples=120)
@given(data=st.data())
def test_weights_equal_the_reduction_of_eager_maps(client, model, data):
    query, token_ids, spans, word_ids, reference = draw_case(data.draw, model)
    query |= draw_reduction(data.draw, query, LAYER_COUNT, HEAD_COUNT)
    row_groups = query_reference.list_row_groups(query, spans, word_ids)
    column_groups = query_reference.list_column_groups(query, spans, word_ids)
    if check_empty_rows_rejected(client, query, row_groups):
        return
    response = post_npz(client, **query)
    names, weights, visible = query_reference.reduce_maps(query, reference, row_groups, column_groups)
    query_reference.assert_weights(response, weights, visible, query.get("top_cols"))
    assert (response["token_ids"], response["heads"]) == (token_ids, names)
    assert response["spans"] == {name: list(pair) for name, pair in spans.items()}
    assert get_bounds(response["rows"]) == [(min(group), max(group) + 1) for group in row_groups]
    if isinstance(query.get("group_cols"), list):
        assert [col["label"] for col in response["cols"]] == [*query["group_cols"], "other"]
        assert get_bounds(response["cols"][:-1]) == [spans[name] for name in query["group_cols"]]
    else:
        # A character that is split between two columns appears in both labels, so labels need not join to the text.
        text, offsets = query["prompt"] + query["output"], get_offsets(model, query["prompt"], query["output"])
        expected_labels = [text[offsets[group[0]][0] : offsets[group[-1]][1]] for group in column_groups]
        assert (response["text"], [col["label"] for col in response["cols"]]) == (text, expected_labels)
        assert get_bounds(response["cols"]) == [(group[0], group[-1] + 1) for group in column_groups]


@pytest.mark.slow
@settings(max_examples=30)
@given(data=st.data())
def test_stats_equal_their_definitions(client, model, data):
    query, token_ids, spans, word_ids, reference = draw_case(data.draw, model)
    query["stats"] = data.draw(
        st.just(True) | st.lists(st.sampled_from(query_reference.STATS), min_size=1, unique=True)
    )
    row_groups = query_reference.list_row_groups(query, spans, word_ids)
    if check_empty_rows_rejected(client, query, row_groups):
        return
    positions = [position - query.get("predicting", 0) for group in row_groups for position in group]
    if isinstance(query.get("group_rows"), list):
        positions = set(positions)
    response = post_json(client, "/attention", **query)
    heads = query_reference.expand_heads(query.get("heads", ["*.*"]), LAYER_COUNT, HEAD_COUNT)
    expected = [query_reference.compute_statistics(reference.maps[head], positions, token_ids) for head in heads]
    assert "weights" not in response
    assert list(response["stats"]) == list(query_reference.STATS if query["stats"] is True else query["stats"])
    for name, values in response["stats"].items():
        assert values == pytest.approx([head_stats[name] for head_stats in expected], abs=1e-4), name


@pytest.mark.slow
@settings(max_examples=40)
@given(data=st.data())
def test_generated_rows_equal_the_predicting_rows_of_the_output(client, model, data):
    draw = data.draw
    prompt = load_reference(model)[0].encode(draw_text(draw, [6, 125, 1400]))
    max_tokens = draw(st.integers(1, 20))
    named_spans, interventions = draw_spans(draw, len(prompt)), draw_interventions(draw)
    spans = named_spans | {"prompt": (0, len(prompt)), "output": (len(prompt), len(prompt) + max_tokens)}
    query = draw_optional_fields(
        draw,
        heads=st.lists(HEAD_NAMES, min_size=1, max_size=4),
        group_cols=st.lists(st.sampled_from(list(spans)), min_size=1, max_size=4),
    )
    query |= draw_reduction(draw, query, LAYER_COUNT, HEAD_COUNT) | {
        "spans": {name: {"tokens": pair} for name, pair in named_spans.items()}
    }
    body = interventions | {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "temperature": 1, "seed": 1}

    unstreamed = post_json(client, "/generate", **body, attention=query)
    streamed = post_stream(client, "/generate", **body, attention=query)
    output = post_json(client, "/generate", **body)["token_ids"]
    assert unstreamed["token_ids"] == [token for event in streamed for token in event["token_ids"]] == output
    assert all(len(event["attention"]["rows"]) == len(event["token_ids"]) for event in streamed)

    query |= {"rows": "output", "predicting": True}
    attention_response = post_json(client, "/attention", prompt=prompt, output=output, **interventions, **query)
    positions = range(len(prompt) + max_tokens)
    row_groups = query_reference.list_row_groups(query, spans, positions)
    column_groups = query_reference.list_column_groups(query, spans, positions)
    _, weights, visible = query_reference.reduce_maps(
        query, run_reference(model, prompt + output, interventions), row_groups, column_groups
    )
    for response in (
        unstreamed["attention"],
        join_attention_chunks([event["attention"] for event in streamed]),
        attention_response,
    ):
        query_reference.assert_weights(response, weights, visible, query.get("top_cols"))
        for name in set(unstreamed["attention"]) - {"weights", "indices"}:
            assert response[name] == attention_response[name], name


def test_stream_that_stops_early_equals_the_unstreamed_response(client):
    query = {"spans": {"a": {"text": "name"}}, "group_cols": ["a"]}
    body = {"prompt": "A name is bound", "max_tokens": 50, "logit_bias": {EOS: 4}, "temperature": 1}
    body["seed"] = next(
        seed for seed in range(100) if 1 < len(post_json(client, "/generate", **body, seed=seed)["token_ids"]) < 50
    )
    unstreamed = post_json(client, "/generate", **body, attention=query)
    joined = join_attention_chunks(
        [event["attention"] for event in post_stream(client, "/generate", **body, attention=query)]
    )
    assert unstreamed["finish_reason"] == "stop"
    assert 1 < len(unstreamed["token_ids"]) == len(joined["rows"]) < 50
    assert joined == unstreamed["attention"]


def test_streamed_rows_cover_the_columns_streamed_so_far(client):
    column_count = 0
    for event in post_stream(client, "/generate", prompt="A name", max_tokens=9, ignore_eos=True, attention={}):
        column_count += len(event["attention"]["cols"])
        assert np.shape(event["attention"]["weights"]) == (
            LAYER_COUNT * HEAD_COUNT,
            len(event["token_ids"]),
            column_count,
        )


def test_top_cols_breaks_ties_by_lowest_index(client):
    response = post_json(
        client, "/attention", prompt=[5] * 70, heads=["0.0"], rows=[1, 69], combine_heads=[0], top_cols=3
    )
    assert response["indices"] == [[[0, 1, -1], [0, 1, 2]]]


def test_integer_grouping_gives_groups_of_near_equal_size(client):
    response = post_json(client, "/attention", prompt=[5] * 100, group_rows=7, group_cols=200)
    edges = [0, *(row["stop"] for row in response["rows"])]
    assert sorted({stop - start for start, stop in pairwise(edges)}) == [14, 15]
    assert np.shape(response["weights"]) == (LAYER_COUNT * HEAD_COUNT, 7, 100)


@pytest.mark.parametrize("query", [{}, {"top_cols": 2}, {"stats": True}, {"heads": [], "logprobs": 2}])
def test_npz_response_equals_json_response(client, query):
    body = query | {"prompt": "猫 and mouse"}
    json_response, npz_response = post_json(client, "/attention", **body), post_npz(client, **body)
    assert set(json_response) == set(npz_response)
    for name, dtype in ("weights", np.float32), ("indices", np.int32):
        if name in json_response:
            assert npz_response[name].dtype == dtype
            assert npz_response.pop(name).tolist() == np.array(json_response.pop(name), dtype).tolist()
    assert json_response == npz_response

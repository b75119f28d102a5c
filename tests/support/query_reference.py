"""A reference implementation of attention queries in NumPy, on full attention maps."""

import numpy as np

STATS = "entropy", "distance", "max", "self", "previous", "first", "duplicate", "induction"


def expand_heads(names, layer_count, head_count):
    pairs = (name.split(".") for name in names)
    return [
        (layer, head)
        for layer_pattern, head_pattern in pairs
        for layer in (range(layer_count) if layer_pattern == "*" else [int(layer_pattern)])
        for head in (range(head_count) if head_pattern == "*" else [int(head_pattern)])
    ]


def split_evenly(positions, group_count):
    group_count = min(group_count, len(positions))
    return [
        positions[len(positions) * index // group_count : len(positions) * (index + 1) // group_count]
        for index in range(group_count)
    ]


def group_positions(positions, grouping, word_ids):
    """`word_ids` holds the word index of each position."""
    if grouping == "token":
        return [[position] for position in positions]
    if grouping == "all":
        return [positions]
    if grouping == "word":
        return [
            [position for position in positions if word_ids[position] == word]
            for word in dict.fromkeys(word_ids[position] for position in positions)
        ]
    return split_evenly(positions, grouping)


def list_row_groups(query, spans, word_ids):
    """Return the token positions of each row of the response."""
    token_count, rows, grouping = len(word_ids), query.get("rows", "all"), query.get("group_rows", "token")

    def drop_unpredicted(positions):
        return [position for position in positions if position or not query.get("predicting")]

    if isinstance(grouping, list):
        return [drop_unpredicted(range(*spans[name])) for name in grouping]
    if isinstance(rows, str):
        rows = range(*({"all": (0, token_count), "last": (token_count - 1, token_count)} | spans)[rows])
    return group_positions(drop_unpredicted(row % token_count for row in rows), grouping, word_ids)


def list_column_groups(query, spans, word_ids):
    positions, grouping = list(range(len(word_ids))), query.get("group_cols", "token")
    if not isinstance(grouping, list):
        return group_positions(positions, grouping, word_ids)
    groups = [list(range(*spans[name])) for name in grouping]
    return [*groups, sorted(set(positions).difference(*groups))]


def reduce_maps(query, reference, row_groups, column_groups):
    """Return the names, weights and visibility mask of the reduced maps, before `top_cols` is applied."""
    heads = expand_heads(query.get("heads", ["*.*"]), *reference.maps.shape[:2])
    row_shift = int(query.get("predicting", False))

    def group_maps(maps):
        maps = np.stack([maps[:, np.array(positions) - row_shift].mean(1) for positions in row_groups], 1)
        return np.stack([maps[:, :, positions].sum(2) for positions in column_groups], 2)

    weights = group_maps(np.array([reference.maps[head] for head in heads], np.float64))
    visible = group_maps(np.array([reference.visible[layer] for layer, _ in heads])) > 0
    match query.get("combine_heads"):
        case None:
            return [f"{layer}.{head}" for layer, head in heads], weights, visible
        case "layer_mean":
            layers = np.array([layer for layer, _ in heads])
            layer_masks = {f"{layer}.*": layers == layer for layer in layers}
            means = np.array([weights[mask].mean(0) for mask in layer_masks.values()])
            return list(layer_masks), means, np.array([visible[mask].any(0) for mask in layer_masks.values()])
        case "mean":
            return ["mean"], weights.mean(0)[None], visible.any(0)[None]
        case "max":
            return ["max"], weights.max(0)[None], visible.any(0)[None]
        case head_weights:
            return ["weighted"], np.tensordot(head_weights, weights, 1)[None], visible.any(0)[None]


def assert_weights(response, weights, visible, top_cols):
    """Columns within the tolerance of each other may swap ranks, so `indices` is checked by the weights it selects."""
    actual = np.array(response["weights"])
    if top_cols is None:
        assert "indices" not in response
        assert actual.shape == weights.shape
        assert np.abs(actual - weights).max() <= 1e-4
        assert not actual[~visible].any()
        return
    indices = np.array(response["indices"])
    assert actual.shape == indices.shape == (*weights.shape[:2], top_cols)
    candidates = np.pad(np.where(visible, weights, -np.inf), [(0, 0), (0, 0), (0, top_cols)], constant_values=-np.inf)
    expected = -np.sort(-candidates)[..., :top_cols]
    is_valid = expected > -np.inf
    assert (indices[~is_valid] == -1).all()
    assert not actual[~is_valid].any()
    assert np.abs(actual[is_valid] - expected[is_valid]).max() <= 1e-4
    assert np.abs(actual[is_valid] - np.take_along_axis(candidates, indices, -1)[is_valid]).max() <= 1e-4
    is_descending, is_ordered_tie = np.diff(actual) < 0, (np.diff(actual) == 0) & (np.diff(indices) > 0)
    assert (is_descending | is_ordered_tie)[is_valid[..., 1:]].all()


def compute_statistics(weights, positions, token_ids, keys=None):
    """Return each statistic of one head's map, averaged over the rows at `positions`. `keys` are its columns."""
    keys = np.array(keys or range(len(token_ids)))
    token_ids, row_values = np.array(token_ids), {name: [] for name in STATS}
    for position in positions:
        row = weights[position].astype(np.float64)
        row_values["entropy"].append(-(row[row > 0] * np.log(row[row > 0])).sum())
        row_values["distance"].append(row @ np.abs(position - np.arange(len(row))))
        row_values["max"].append(row.max())
        row_values["self"].append(row[position])
        row_values["previous"].append(row[position - 1] if position else 0)
        row_values["first"].append(row[keys[0]])
        if len(duplicates := keys[(token_ids[keys] == token_ids[position]) & (keys < position)]):
            row_values["duplicate"].append(row[duplicates].sum())
            row_values["induction"].append(row[duplicates + 1].sum())
    return {name: np.mean(values) if values else None for name, values in row_values.items()}

"""JSON encoding of NumPy values where orjson is not installed, and the framing of events."""

import json
import sys

import numpy as np
import pytest
from in_process import create_app_client

from clearhead_service.api.serialization import MAX_ENCODED_VALUES, encode_events
from clearhead_service.api.serialization import encode_with_msgspec as dumps


def test_float32_round_trips_exactly():
    random_bits = np.random.default_rng(0).integers(1 << 32, size=200_000, dtype=np.uint32)
    powers_of_two = np.arange(1, 255, dtype=np.uint32) << 23  # where the spacing of float32 changes
    subnormals = np.arange(100, dtype=np.uint32)
    bits = np.concatenate([random_bits, powers_of_two - 1, powers_of_two, powers_of_two + 1, subnormals])
    bits = bits[np.isfinite(bits.view(np.float32))]
    decoded = np.array(json.loads(dumps(bits.view(np.float32))), np.float32)
    np.testing.assert_array_equal(decoded.view(np.uint32), bits)


def test_float32_has_no_float64_digits():
    assert dumps(np.array([0, 1, 0.25, 1 / 3], np.float32)) == b"[0.0,1.0,0.25,0.33333334]"


def test_non_finite_values_are_null():
    assert dumps([float("-inf"), np.array([np.nan, np.inf], np.float32)]) == b"[null,[null,null]]"


def test_numpy_scalars_are_numbers():
    assert dumps([np.float32(0.5), np.float64(0.1), np.int32(-1), np.True_]) == b"[0.5,0.1,-1,true]"


@pytest.mark.parametrize(
    "shape", [(0, 3), (MAX_ENCODED_VALUES + 1,), (2, MAX_ENCODED_VALUES + 1), (3, 5, MAX_ENCODED_VALUES // 8)]
)
def test_array_keeps_its_shape_and_order(shape):
    array = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    assert json.loads(dumps({"indices": array})) == {"indices": array.tolist()}


def test_unsupported_type_raises():
    with pytest.raises(TypeError, match="cannot encode object"):
        dumps(object())


def test_event_with_every_character_is_one_line():
    text = "".join(chr(code) for code in range(sys.maxunicode + 1) if not 0xD800 <= code <= 0xDFFF) + "\\\u2028"
    line, blank_line = encode_events([{"text": text}]).decode().splitlines()
    assert (json.loads(line.removeprefix("data: ")), blank_line) == ({"text": text}, "")


def test_info_with_a_memory_setting_is_encoded_without_orjson(architecture_directories):
    with create_app_client(architecture_directories["llama"], memory="256MiB") as client:
        assert json.loads(dumps(client.app.state.llm.get_info()))["limits"]["memory"] == 256 << 20

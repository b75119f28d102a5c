"""/v1/models, and the `model` field of a request."""

import openai
import pytest
from api_helpers import (
    MINIMAL_BODIES,
    post_invalid,
)
from server_process import SMOL


def test_models_route_lists_only_the_served_model(openai_client):
    assert [model.id for model in openai_client.models.list()] == [SMOL]
    assert openai_client.models.retrieve(SMOL).max_model_len == 8192
    with pytest.raises(openai.NotFoundError, match=SMOL):
        openai_client.models.retrieve("gpt-4o")


@pytest.mark.parametrize("route", MINIMAL_BODIES)
def test_unknown_model_is_a_404_that_names_the_served_model(smol_client, route):
    assert SMOL in post_invalid(smol_client, route, 404, model="gpt-4o")["message"]

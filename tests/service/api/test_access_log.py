"""The JSON access log."""

import pytest
from api_helpers import API_KEYS, build_auth_header
from raw_http import read_log_lines, wait_until

pytestmark = pytest.mark.slow  # `authenticated_server` starts a process


def test_each_request_logs_one_line_without_keys_or_prompts(authenticated_server):
    headers = build_auth_header(API_KEYS[0]) | {"X-Request-Id": "trace-1"}
    response = authenticated_server.client.post(
        "/generate?secret", json={"prompt": "a secret", "max_tokens": 3}, headers=headers
    )
    assert response.headers["x-request-id"] == "trace-1"
    authenticated_server.client.post(
        "/generate", json={"prompt": "a secret", "secret": 1}, headers=build_auth_header(API_KEYS[1])
    )
    unauthorized_response = authenticated_server.client.get(
        "/secret", headers=build_auth_header("secret") | {"X-Request-Id": '"secret"}'}
    )
    assert wait_until(lambda: unauthorized_response.headers["x-request-id"] in authenticated_server.log)
    (line,) = [line for line in read_log_lines(authenticated_server) if line["id"] == "trace-1"]
    assert (
        line.items() >= ({"method": "POST", "route": "/generate", "outcome": "200"} | response.json()["usage"]).items()
    )
    assert "secret" not in authenticated_server.log

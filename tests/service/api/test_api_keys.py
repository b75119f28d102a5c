"""Authentication with --api-key."""

import contextlib
import json

import pytest
from api_helpers import API_KEYS, SHORT_BODY, build_auth_header
from raw_http import build_request_head, open_socket, read_response

pytestmark = pytest.mark.slow  # `authenticated_server` starts a process


def test_unauthenticated_bodies_are_not_buffered(authenticated_server):
    with contextlib.ExitStack() as uploads:
        for _ in range(80):  # in total, more than the memory budget for request bodies
            upload = uploads.enter_context(
                open_socket(authenticated_server, build_request_head("/health", "Content-Length: 2000000"))
            )
            upload.sendall(b" " * 1_999_999)
            assert upload.recv(12) == b"HTTP/1.1 405"
        body = json.dumps({"prompt": "The", "max_tokens": 1}).ljust(2_000_000)
        assert (
            authenticated_server.client.post(
                "/generate", content=body, headers=build_auth_header(API_KEYS[0])
            ).status_code
            == 200
        )


def test_every_route_except_health_requires_a_key(authenticated_server):
    paths = authenticated_server.client.get("/openapi.json").json()["paths"]
    assert len(paths) >= 10
    invalid_headers = [
        {},
        build_auth_header("wrong"),
        build_auth_header(API_KEYS[0][:-1]),
        {"Authorization": f"Basic {API_KEYS[0]}"},
    ]
    for path, methods in paths.items():
        for method in methods if path != "/health" else ():
            for headers in *invalid_headers, {"Authorization": b"Bearer \xff"}, {"Host": "localhost:1/health?"}:
                response = authenticated_server.client.request(method, path, headers=headers, json=SHORT_BODY)
                assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
            for key in API_KEYS:
                assert (
                    authenticated_server.client.request(
                        method, path, headers=build_auth_header(key), json=SHORT_BODY
                    ).status_code
                    != 401
                )


@pytest.mark.parametrize("path", ["/", "/health", "/docs", "/openapi.json", "/explorer/main.js"])
def test_public_paths_require_no_key(authenticated_server, path):
    assert authenticated_server.client.get(path).status_code == 200


@pytest.mark.parametrize(
    "path", ["//info", "/info/", "/%69nfo", "/health/../info", "/explorer/../info", "/swagger/%2e%2e/info", "/info%0a"]
)
def test_path_variants_do_not_bypass_authentication(authenticated_server, path):
    request = f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()
    status, _ = read_response(open_socket(authenticated_server, request))
    assert status in (401, 404)


def test_each_key_has_its_own_prefix_cache(authenticated_server):
    body = {"prompt": [9] * 200, "max_tokens": 4, "logprobs": 0}
    responses = [
        authenticated_server.client.post("/generate", json=body, headers=build_auth_header(key)).json()
        for key in API_KEYS * 2
    ]
    assert [response["usage"]["cached_tokens"] for response in responses] == [0, 0, 192, 192]
    assert len({tuple(response["logprobs"]) for response in responses}) == 1

"""Host names, CORS, the served model's name, and the media types of static files."""

import json
import mimetypes
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from in_process import create_app_client
from playwright.sync_api import sync_playwright
from server_process import CLEARHEAD_COMMAND, REPOSITORY_ROOT, Server
from starlette.datastructures import Headers
from starlette.testclient import TestClient
from tiny_models import create_tiny_checkpoint

from clearhead_service.api.auth import ANONYMOUS_TENANT, AccessControl
from clearhead_service.api.server import create_server_app
from clearhead_service.errors import RequestError
from clearhead_service.settings import Settings

SHORT_BODY = {"prompt": "The", "max_tokens": 2}
APP_ORIGIN, KEY = "https://app.example", "secret"
IMAGE_HOST = re.search(r"CLEARHEAD_HOST=(\S+)", (REPOSITORY_ROOT / "Dockerfile").read_text())[1]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return create_tiny_checkpoint(tmp_path_factory.mktemp("model"))


def get_status(method, path, headers, **options):
    settings = Settings(**{"host": IMAGE_HOST} | options)
    access = AccessControl(settings.api_key, settings.host, settings.allowed_host, settings.cors_origin)
    try:
        access.authorize_request(method, path, Headers(headers))
    except RequestError as error:
        return error.status
    return 200


@pytest.mark.parametrize(
    "host",
    [
        *("localhost:8000", "10.1.2.3:8000", "[fd00::1]:8000", "cpu:8000", "host.docker.internal:8000", "clearhead"),
        *("clearhead.default.svc", "Clearhead.default.svc.cluster.local.:80"),
    ],
)
def test_image_accepts_addresses_and_private_names(host):
    assert get_status("GET", "/metrics", {"host": host}) == 200
    assert get_status("POST", "/generate", {"host": host, "origin": f"http://{host}"}) == 200


PUBLIC_HEADERS = {"host": "llm.example:8000"}
REBINDING_HEADERS = PUBLIC_HEADERS | {"origin": "http://llm.example:8000"}


@pytest.mark.parametrize(
    ("method", "path", "headers", "options", "expected"),
    [
        ("POST", "/generate", REBINDING_HEADERS, {}, 403),
        ("POST", "/generate", PUBLIC_HEADERS | {"origin": "null"}, {}, 403),
        ("POST", "/generate", REBINDING_HEADERS, {"cors_origin": APP_ORIGIN}, 403),
        ("GET", "/info", PUBLIC_HEADERS, {}, 403),
        ("GET", "/info", {"host": "10.1.2.3.rebound.example"}, {}, 403),
        ("GET", "/health", PUBLIC_HEADERS, {}, 200),
        ("POST", "/generate", PUBLIC_HEADERS, {}, 200),
        ("GET", "/info", PUBLIC_HEADERS | {"origin": APP_ORIGIN}, {"cors_origin": APP_ORIGIN}, 200),
        ("POST", "/generate", REBINDING_HEADERS, {"api_key": KEY}, 401),
        ("POST", "/generate", REBINDING_HEADERS | {"authorization": f"Bearer {KEY}"}, {"api_key": KEY}, 200),
        ("POST", "/generate", REBINDING_HEADERS, {"allowed_host": "other.example, HTTP://LLM.example.:443/"}, 200),
        ("POST", "/generate", PUBLIC_HEADERS, {"allowed_host": "other.example"}, 403),
        ("GET", "/info", PUBLIC_HEADERS, {"allowed_host": "*.example"}, 200),
        ("GET", "/info", {"host": "notllm.example"}, {"allowed_host": "*.llm.example"}, 403),
        ("GET", "/info", PUBLIC_HEADERS, {"allowed_host": "*", "host": "127.0.0.1"}, 200),
        ("GET", "/info", PUBLIC_HEADERS, {"allowed_host": "llm.example", "host": "127.0.0.1"}, 200),
        ("GET", "/info", {"host": "[fd00::1]"}, {"allowed_host": "FD00:0::1", "host": "127.0.0.1"}, 200),
        ("GET", "/health", {"host": "printer.local"}, {"host": "127.0.0.1"}, 403),
        ("POST", "/generate", {"origin": APP_ORIGIN, "sec-fetch-site": "cross-site"}, {"cors_origin": "*"}, 200),
    ],
)
def test_host_and_origin_checks(method, path, headers, options, expected):
    assert get_status(method, path, headers, **options) == expected


def test_public_paths_have_their_own_tenant_only_on_a_server_with_keys():
    headers = Headers({"authorization": f"Bearer {KEY}"})
    assert AccessControl([KEY], "::1").authorize_request("POST", "/health", headers) == ANONYMOUS_TENANT == -1
    assert (
        AccessControl([KEY], "::1").authorize_request("GET", "/info", headers)
        == AccessControl([], "::1").authorize_request("GET", "/health", headers)
        == 0
    )


def test_origins_are_normalized_to_what_a_browser_sends(monkeypatch):
    expected = {
        "HTTPS://App.Example:443/": "https://app.example",
        "http://localhost:3000/": "http://localhost:3000",
        "http://[0::1]:80": "http://[::1]",
        "https://bücher.example": "https://xn--bcher-kva.example",
        "tauri://localhost": "tauri://localhost",
    }
    monkeypatch.setenv("CLEARHEAD_CORS_ORIGIN", ", ".join(expected))
    assert Settings().cors_origin == list(expected.values())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("cors_origin", text) for text in ("localhost:3000", "null", "http://a/app", "http://*.a", "http://a:x", "")),
        *(("allowed_host", text) for text in ("a b", "a/v1", "a.*", "user@a", "")),
    ],
)
def test_invalid_origin_or_host_is_named(name, value):
    with pytest.raises(ValueError, match=re.escape(f"{value!r} is not a")):
        Settings(**{name: [value]})


def test_invalid_flag_is_one_line():
    result = subprocess.run(
        [*CLEARHEAD_COMMAND, "serve", "--cors-origin", "app.example"], capture_output=True, text=True
    )
    assert result.returncode == 1
    assert result.stderr.startswith("error: --cors-origin (CLEARHEAD_CORS_ORIGIN): 'app.example' is not an origin")


FETCH_SCRIPT = """async ([url, options]) => {
    try {
        const response = await fetch(url, options);
        return [response.status, response.headers.get("x-request-id") !== null, await response.text()];
    } catch {
        return ["blocked"];
    }
}"""


@pytest.mark.slow
def test_browser_streams_and_reads_errors_only_from_an_allowed_origin(model):
    flags = "--cors-origin", "http://other.localhost", "--cors-origin", "HTTP://App.localhost:80/", "--api-key", KEY
    with (
        Server(model, "--threads", 1, "--served-model-name", "tiny", *flags) as server,
        sync_playwright() as playwright,
    ):
        # The pages come from the server too: the browser maps their origins to its port.
        rules = f"--host-resolver-rules=MAP *.localhost:80 127.0.0.1:{server.port}"
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=[rules]).new_page()

        def fetch_stream(key):
            headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json", "X-Stainless-Lang": "js"}
            options = {"method": "POST", "headers": headers, "body": json.dumps(SHORT_BODY | {"stream": True})}
            return page.evaluate(FETCH_SCRIPT, [f"{server.url}/v1/completions", options])

        page.goto("http://app.localhost/health")
        status, has_request_id, text = fetch_stream(KEY)
        assert (status, has_request_id) == (200, True)
        assert '"model":"tiny"' in text
        assert text.endswith("data: [DONE]\n\n")
        assert fetch_stream("wrong")[:2] == [401, True]
        page.goto("http://unlisted.localhost/health")
        assert fetch_stream(KEY) == ["blocked"]


def test_cors_exposes_retry_after_and_rejects_other_origins(model):
    with create_app_client(model, cors_origin=APP_ORIGIN) as client:
        response = client.post("/generate", json=SHORT_BODY, headers={"Origin": APP_ORIGIN})
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, APP_ORIGIN)
        assert response.headers["access-control-expose-headers"] == "X-Request-Id, Retry-After"
        response = client.post("/generate", json=SHORT_BODY, headers={"Origin": "https://other.example"})
        assert (response.status_code, response.headers.get("access-control-allow-origin")) == (403, None)


@pytest.mark.parametrize("suffix", ["", "/"])
def test_directory_is_addressable_with_or_without_a_trailing_slash(model, suffix):
    with create_app_client(model + suffix) as client:
        for name in model, f"{model}/":
            assert client.post("/v1/completions", json=SHORT_BODY | {"model": name}).status_code == 200
            assert client.get(f"/v1/models/{name}").json()["id"] == model + suffix
        assert client.get("/v1/models/").json() == client.get("/v1/models").json()
        assert client.get("/v1/models/").json()["object"] == "list"


def test_served_model_name_replaces_the_name_but_keeps_the_pruning_file(model, tmp_path):
    (tmp_path / "heads.json").write_text(json.dumps({"version": 1, "model": model, "heads": ["1.2"]}))
    with create_app_client(model, served_model_name="tiny", prune=tmp_path / "heads.json") as client:
        info = client.get("/info").json()
        assert (info["model"], info["checkpoint"], info["pruned"]) == ("tiny", model, ["1.2"])
        assert [card["id"] for card in client.get("/v1/models").json()["data"]] == ["tiny"]
        assert client.post("/v1/completions", json=SHORT_BODY | {"model": "tiny"}).json()["model"] == "tiny"
        assert client.post("/v1/completions", json=SHORT_BODY | {"model": model}).status_code == 404


@pytest.mark.slow
def test_pruning_file_of_a_renamed_server_fits_the_model_under_any_name(model, tmp_path):
    text_path, path = tmp_path / "text.txt", tmp_path / "heads.json"
    text_path.write_text("The execution of a program starts in its main module.")
    with Server(f"{model}/", "--threads", 1, "--served-model-name", "tiny") as server:
        subprocess.run(
            [*CLEARHEAD_COMMAND, "heads", text_path, "--url", server.url, "--budget", "9", "--out", path], check=True
        )
    file = json.loads(path.read_text())
    for file_model, served_name in (file["model"], None), (file["model"], "other"), ("tiny", "tiny"):
        path.write_text(json.dumps(file | {"model": file_model}))
        with create_app_client(model, served_model_name=served_name, prune=path) as client:
            assert sorted(client.get("/info").json()["pruned"]) == sorted(file["heads"]) != []


def test_static_files_ignore_the_media_types_of_the_system(model):
    expected = {
        "/": "text/html",
        "/explorer/main.js": "text/javascript",
        "/explorer/page.css": "text/css",
        "/explorer/icon.svg": "image/svg+xml",
        "/swagger/swagger-ui-bundle.js": "text/javascript",
        "/swagger/favicon.png": "image/png",
    }
    for path in expected:
        mimetypes.add_type("text/plain", Path(path).suffix or ".html")
    client = TestClient(create_server_app(Settings(model=model, device="cpu", threads=1)), base_url="http://localhost")
    assert {path: client.get(path).headers["content-type"].partition(";")[0] for path in expected} == expected

"""The whole app inside the test's process, which is much cheaper than a server for a tiny checkpoint."""

import io
import json

import numpy as np
from starlette.testclient import TestClient

from clearhead_service.api.app import create_app
from clearhead_service.settings import Settings

BACKENDS = "auto", "torch"  # values of --kernels


def create_app_client(model, **settings):
    """Use it as a context manager, which runs the engine."""
    settings = {"device": "cpu", "dtype": "float32", "threads": 1} | settings
    return TestClient(create_app(Settings(model=str(model), **settings)), base_url="http://localhost")


def post_npz(client, **body):
    """Return the npz response of /attention as one dict."""
    # An httpx response is in a reference cycle, so `response.content` would stay in memory until a garbage collection.
    content = io.BytesIO()
    with client.stream("POST", "/attention", json=body | {"format": "npz"}) as response:
        assert response.status_code == 200, response.read()
        content.writelines(response.iter_bytes())
    content.seek(0)
    with content, np.load(content, allow_pickle=False) as archive:
        return json.loads(str(archive["meta"])) | {name: archive[name] for name in archive.files if name != "meta"}

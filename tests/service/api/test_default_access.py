"""Access control without flags: the bind address, and the Host, Origin and Sec-Fetch-Site checks."""

import psutil
import pytest
from api_helpers import SHORT_BODY
from in_process import create_app_client


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9"}, 200),
        ({"Host": "[::1]:9"}, 200),
        ({"Host": "app.localhost"}, 200),
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),
        ({"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "rebound.example:9"}, 403),
        ({"Host": "localhost.example"}, 403),
        ({"Host": "localhost:9", "Origin": "http://localhost:10"}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
    ],
)
def test_cross_site_requests_are_rejected(tiny_server, headers, status):
    response = tiny_server.client.post("/generate", json=SHORT_BODY, headers=headers)
    assert response.status_code == status
    assert "access-control-allow-origin" not in response.headers


def test_server_listens_on_loopback_by_default(tiny_server):
    listening = [
        connection
        for connection in psutil.Process(tiny_server.process.pid).net_connections()
        if connection.status == "LISTEN"
    ]
    assert [connection.laddr.ip for connection in listening] == ["127.0.0.1"]


def test_wildcard_host_setting_accepts_a_service_name(tiny_server):
    with create_app_client(tiny_server.model, host="0.0.0.0") as client:  # in process, so no socket is bound
        assert client.post("/generate", json=SHORT_BODY, headers={"Host": "clearhead.default.svc"}).status_code == 200

"""Socket-level HTTP requests, and readers of a server's metrics and log."""

import http.client
import json
import socket
import time

from prometheus_client.parser import text_string_to_metric_families


def open_socket(server, data=b""):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    connection.settimeout(60)
    connection.connect(("127.0.0.1", server.port))
    connection.sendall(data)
    return connection


def build_request_head(route, *headers):
    return "\r\n".join([f"POST {route} HTTP/1.1", "Host: localhost", *headers, "", ""]).encode()


def send_request(server, route, *headers, **body):
    """Send a request and return its socket, without reading the response."""
    data = json.dumps(body).encode()
    return open_socket(server, build_request_head(route, f"Content-Length: {len(data)}", *headers) + data)


def read_response(connection):
    """Return the status and the body, and close the connection."""
    with connection, http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.read()


def read_metric(client, name, **labels):
    """Return the sum of the samples of `clearhead_{name}` that have `labels`."""
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == f"clearhead_{name}"]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def read_log_lines(server):
    return [json.loads(line) for line in server.log.splitlines() if line.startswith("{")]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition is still false after 60 s"
        time.sleep(0.02)
    return result


def is_idle(client):
    gauges = "queue_length", "running_requests", "cache_usage_ratio", "answer_memory_usage_ratio"
    return not any(read_metric(client, gauge) for gauge in gauges)

"""A Hugging Face hub on loopback, with one repository whose files are those of a directory."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPOSITORY, COMMIT = "someone/tiny", "a" * 40


class MockHub(ThreadingHTTPServer):
    """Every other repository is gated."""

    def __init__(self, directory):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.directory, self.main_commit = directory, COMMIT
        self.requests, self.downloads = [], []

    def stop(self):
        self.shutdown()
        self.server_close()


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        commit = COMMIT if COMMIT in path else hub.main_commit
        files = {
            file.relative_to(hub.directory).as_posix(): file.read_bytes()
            for file in hub.directory.rglob("*")
            if file.is_file()
        }
        hashes = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if path.startswith(f"/api/models/{REPOSITORY}/tree/"):
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": hashes[name]} for name in files]
            self.send_body(200, json.dumps(tree).encode())
        elif path.startswith(f"/api/models/{REPOSITORY}"):
            self.send_body(200, json.dumps({"id": REPOSITORY, "sha": commit}).encode())
        elif not path.startswith(f"/{REPOSITORY}/resolve/"):
            self.send_body(401, b"", {"X-Error-Code": "GatedRepo"})
        elif (name := path.split("/", 5)[5]) in files:
            hub.downloads += [name] * (self.command == "GET")
            self.send_body(200, files[name], {"X-Repo-Commit": commit, "ETag": f'"{hashes[name]}"'})
        else:
            self.send_body(404, b"", {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def send_body(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass

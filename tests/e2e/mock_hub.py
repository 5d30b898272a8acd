"""A model hub on loopback. Like the real one, it redirects downloads of weights to another host."""

import hashlib
import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

MODEL = "owner/tiny"
PAGE_SIZE = 3


@dataclass
class Download:
    name: str
    first_byte: int
    authorization: str | None


def is_large(name):
    return name.endswith(".safetensors")


class Listener(ThreadingHTTPServer):
    request_queue_size = 64  # A parallel download that overflows the backlog waits a second to try again.


class MockHub:
    def __init__(self, files):
        self.files = files
        self.commit = "c" * 40
        self.revision = "main"  # The one branch or tag, which names that commit.
        self.token = None  # If set, the model is gated.
        self.is_down = False
        self.honours_ranges = True
        self.faults = {}  # By file name: what to send in place of its bytes, once.
        self.downloads = []
        self.front, self.storage = (Listener(("127.0.0.1", 0), Handler) for _ in range(2))
        for server in (self.front, self.storage):
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        self.url = f"http://localhost:{self.front.server_port}"  # In a log, 127.0.0.1 is the server under test.

    def close(self):
        for server in (self.front, self.storage):
            server.shutdown()
            server.server_close()

    def hash(self, name):
        data = self.files[name]
        return (hashlib.sha256(data) if is_large(name) else hashlib.sha1(b"blob %d\0" % len(data) + data)).hexdigest()

    def entry(self, name):
        size = len(self.files[name])
        if is_large(name):
            lfs = {"oid": self.hash(name), "size": size, "pointerSize": 134}
            return {"type": "file", "path": name, "size": size, "oid": "0" * 40, "lfs": lfs}
        return {"type": "file", "path": name, "size": size, "oid": self.hash(name)}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        path = unquote(url.path)
        if hub.is_down:
            self.answer(503)
        elif self.server is hub.storage:
            self.send_file(path[1:])
        elif path.startswith(f"/api/models/{MODEL}/revision/"):
            self.send_commit(unquote(url.path.rpartition("/")[2]))
        elif path == f"/api/models/{MODEL}/tree/{hub.commit}":
            self.send_page(int(parse_qs(url.query).get("cursor", [0])[0]))
        elif path.startswith(f"/{MODEL}/resolve/"):
            self.resolve(path.split("/", 5)[5])
        else:
            self.answer(401, headers={"X-Error-Code": "RepoNotFound"})

    def do_HEAD(self):
        self.do_GET()

    def send_commit(self, revision):
        if revision in (self.server.hub.revision, self.server.hub.commit):
            self.answer(200, json.dumps({"id": MODEL, "sha": self.server.hub.commit}).encode())
        else:
            self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})

    def send_page(self, start):
        hub = self.server.hub
        page = [hub.entry(name) for name in sorted(hub.files)[start : start + PAGE_SIZE]]
        link = f'<{hub.url}{urlsplit(self.path).path}?recursive=true&cursor={start + PAGE_SIZE}>; rel="next"'
        self.answer(200, json.dumps(page).encode(), {"Link": link} if start + PAGE_SIZE < len(hub.files) else {})

    def resolve(self, name):
        hub = self.server.hub
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.answer(401, headers={"X-Error-Code": "GatedRepo"})
        elif is_large(name):
            location = f"http://127.0.0.1:{hub.storage.server_port}/{quote(name)}"
            linked = {"X-Linked-Etag": f'"{hub.hash(name)}"', "X-Linked-Size": len(hub.files[name])}
            self.answer(302, headers={"Location": location, "X-Repo-Commit": hub.commit, **linked})
        else:
            self.send_file(name)

    def send_file(self, name):
        hub = self.server.hub
        data = hub.files[name]
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if hub.honours_ranges else 0
        body = data[start:]
        if self.command == "GET":
            hub.downloads.append(Download(name, start, self.headers["Authorization"]))
            body = hub.faults.pop(name, body)
        headers = {
            "ETag": f'"{hub.hash(name)}"',
            "X-Repo-Commit": hub.commit,
            "Content-Length": max(len(body), len(data) - start),
        }
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        self.answer(206 if start else 200, body, headers)

"""A stand-in for the Hugging Face Hub on the loopback interface, which serves local folders."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_FILE = re.compile(r"/(?P<name>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<file>.+)")
_API = re.compile(r"/api/models/(?P<name>[^/]+/[^/]+)(/(?P<verb>\w+)/(?P<revision>[^/]+))?")


def _digest(data):
    return hashlib.sha1(data).hexdigest()


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.folders = {}  # by (repository, branch)
        self.token = None  # if it is set, files are gated
        self.fault = lambda method, path: None  # gives a status to answer with, or None
        self.requests = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if status := hub.fault(self.command, path):
            return self._answer(status)
        found = _FILE.fullmatch(path) or _API.match(path)
        branches = {b: f for (name, b), f in hub.folders.items() if found and name == found["name"]}
        if not branches:
            return self._answer(401, {"X-Error-Code": "RepoNotFound"})
        commits = {_digest(branch.encode()): folder for branch, folder in branches.items()}
        revision = found["revision"] or "main"
        commit = revision if revision in commits else _digest(revision.encode())
        if commit not in commits:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        folder = commits[commit]
        paths = [path for path in folder.rglob("*") if path.is_file()]
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}

        if found.re is _API:
            info = {
                "id": found["name"],
                "sha": commit,
                "siblings": [{"rfilename": n} for n in files],
            }
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": _digest(data)}
                for name, data in files.items()
            ]
            return self._answer(
                200, {}, json.dumps(tree if found["verb"] == "tree" else info).encode()
            )
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self._answer(403, {"X-Error-Code": "GatedRepo"})
        if (data := files.get(found["file"])) is None:
            return self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self._answer(200, {"X-Repo-Commit": commit, "ETag": f'"{_digest(data)}"'}, data)

    do_HEAD = do_GET

    def _answer(self, status, headers=(), body=b""):
        self.send_response(status)
        for key, value in (dict(headers) | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass

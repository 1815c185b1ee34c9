"""A stand-in for the Hugging Face hub, which serves folders and notes what is downloaded."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34
_ID = r"(?P<id>[^/]+/[^/]+)"
_ROUTES = {
    "tree": rf"/api/(?:models|datasets)/{_ID}/tree/(?P<revision>[^/]+)",
    "listing": rf"/api/(?:models|datasets)/{_ID}(?:/revision/(?P<revision>[^/]+))?",
    "file": rf"(?:/datasets)?/{_ID}/resolve/(?P<revision>[^/]+)/(?P<name>.+)",
}


class Handler(BaseHTTPRequestHandler):
    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(handler, **state):
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    vars(server).update(state, url=f"http://127.0.0.1:{server.server_port}")
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def commit_of(revision):
    return COMMIT if revision == "main" else hashlib.sha1(revision.encode()).hexdigest()


class Hub(Handler):
    """The server's state:

    `repositories`: folders by id, and by `id@revision` for other revisions than main.
    `downloads`: a list of (id, file).
    `failures`: for "listing" and "file", the (status, headers) of the next replies.
    """

    def do_GET(self):
        path = urlsplit(self.path).path
        found = ((route, re.fullmatch(pattern, path)) for route, pattern in _ROUTES.items())
        route, match = next((pair for pair in found if pair[1]), (None, None))
        if failures := self.server.failures.get(route):
            status, headers = failures.pop(0)
            return self.reply(status, **headers)
        revisions = self._revisions(match and match["id"])
        if not revisions:
            return self.reply(404, X_Error_Code="RepoNotFound")
        asked = unquote(match["revision"] or "main")
        commit = asked if asked in revisions else commit_of(asked)
        if commit not in revisions:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        folder = revisions[commit]
        if route == "file":
            return self._send(match["id"], commit, folder, unquote(match["name"]))
        names = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
        if route == "tree":
            body = [_entry(folder, name) for name in names]
        else:
            body = {"id": match["id"], "sha": commit, "siblings": [{"rfilename": n} for n in names]}
        return self.reply(200, json.dumps(body).encode())

    do_HEAD = do_GET

    def _revisions(self, repo_id):
        return {
            commit_of(key.partition("@")[2] or "main"): folder
            for key, folder in self.server.repositories.items()
            if key.partition("@")[0] == repo_id
        }

    def _send(self, repo_id, commit, folder, name):
        if self.command == "GET":
            self.server.downloads.append((repo_id, name))
        body = (folder / name).read_bytes()
        return self.reply(200, body, X_Repo_Commit=commit, ETag=hashlib.sha256(body).hexdigest())


def _entry(folder, name):
    body = (folder / name).read_bytes()
    return {
        "type": "file",
        "path": name,
        "size": len(body),
        "oid": hashlib.sha256(body).hexdigest(),
    }

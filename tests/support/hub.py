"""A stand-in for the Hugging Face hub, which serves folders and notes what is downloaded."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34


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
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


class Hub(Handler):
    """The server has `repositories`, folders by id, and `downloads`, a list of (id, file)."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        listing = re.fullmatch(r"/api/(?:models|datasets)/([^/]+/[^/]+)(?:/revision/.+)?", path)
        match = listing or re.fullmatch(r"(?:/datasets)?/([^/]+/[^/]+)/resolve/[^/]+/(.+)", path)
        folder = self.server.repositories.get(match and match[1])
        if folder is None:
            return self.reply(404, X_Error_Code="RepoNotFound")
        if listing:
            files = [
                {"rfilename": str(p.relative_to(folder))} for p in folder.rglob("*") if p.is_file()
            ]
            return self.reply(
                200, json.dumps({"id": match[1], "sha": COMMIT, "siblings": files}).encode()
            )
        body = (folder / match[2]).read_bytes()
        if self.command == "GET":
            self.server.downloads.append(match.groups())
        return self.reply(200, body, X_Repo_Commit=COMMIT, ETag=hashlib.sha256(body).hexdigest())

    do_HEAD = do_GET

"""A stand-in for W&B that carries the real client through uploading and downloading artifacts."""

import gzip
import json
import re
from urllib.parse import quote

from tests.support.hub import Handler

ENTITY = "lab"


class WandB(Handler):
    """The server has `artifacts` (a list), `blobs` (a dict), and `refuses_uploads`."""

    def body(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return gzip.decompress(data) if self.headers.get("Content-Encoding") == "gzip" else data

    def do_PUT(self):
        self.server.blobs[self.path] = self.body()
        self.reply(403 if self.server.refuses_uploads and "/run/" not in self.path else 200)

    def do_GET(self):
        self.reply(
            200, self.server.blobs[self.path]
        ) if self.path in self.server.blobs else self.reply(404)

    def do_POST(self):
        body, data = self.body(), {}
        if self.path == "/graphql":
            request = json.loads(body)
            operation = re.search(r"(?:query|mutation)\s+(\w+)", request["query"])[1]
            data = {"data": self.answer(operation, request.get("variables") or {})}
        self.reply(200, json.dumps(data).encode(), Content_Type="application/json")

    def url(self, *parts):
        return "/".join([self.server.url, "blob", *(quote(str(part)) for part in parts)])

    def answer(self, operation, variables):
        artifacts, given = self.server.artifacts, variables.get("input") or variables
        match operation:
            case "Viewer" | "GetDefaultEntity" | "GetViewer":
                names = dict.fromkeys(("id", "entity", "username", "name"), ENTITY)
                return {"viewer": names | {"email": "", "flags": "{}", "teams": {"edges": []}}}
            case "UpsertBucket":
                project = {
                    "id": "p",
                    "name": given.get("project") or "calib",
                    "entity": {"id": "e", "name": ENTITY},
                }
                bucket = {
                    "id": "r",
                    "name": given.get("name") or "r",
                    "displayName": "r",
                    "project": project,
                }
                return {"upsertBucket": {"inserted": True, "bucket": bucket}}
            case "ServerFeaturesQuery":
                return {"serverInfo": {"features": []}}
            case "ArtifactType":
                return {"project": {"artifact": None}}
            case "CreateArtifact":
                artifacts.append(
                    given | {"id": str(len(artifacts)), "files": [], "committed": False}
                )
                made = {"id": artifacts[-1]["id"], "state": "PENDING"}
                return {
                    "createArtifact": {
                        "artifact": made | {"artifactSequence": {"latestArtifact": None}}
                    }
                }
            case "CreateArtifactManifest":
                file = {
                    "id": "f",
                    "uploadUrl": self.url(given["artifactID"], ".manifest"),
                    "uploadHeaders": [],
                }
                return {"createArtifactManifest": {"artifactManifest": {"id": "m", "file": file}}}
            case "CreateArtifactFiles":
                edges = []
                for file in given["artifactFiles"]:
                    artifacts[int(file["artifactID"])]["files"].append(file["name"])
                    node = {
                        "uploadUrl": self.url(file["artifactID"], file["name"]),
                        "uploadHeaders": [],
                    }
                    edges.append({"node": node | {"artifact": {"id": file["artifactID"]}}})
                return {"createArtifactFiles": {"files": {"edges": edges}}}
            case "CommitArtifact":
                artifacts[int(given["artifactID"])]["committed"] = True
                return {"commitArtifact": {"artifact": {"id": given["artifactID"], "digest": "d"}}}
            case "CreateRunFiles":
                files = [
                    {"name": name, "uploadUrl": self.url("run", name)} for name in given["files"]
                ]
                return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}
            case "ArtifactByID":
                return {"artifact": self.describe(artifacts[int(given["id"])])}
            case "ArtifactMembershipByName":
                found = self.find(*given["name"].split(":"))
                return {
                    "project": {"artifactCollectionMembership": found and self.membership(found)}
                }
            case "FetchArtifactManifest":
                file = {"directUrl": self.url(given["id"], ".manifest")}
                return {"artifact": {"currentManifest": {"file": file}}}
            case "GetArtifactMembershipFileUrls":
                found = self.find(given["collection"], given["alias"])
                manifest = self.server.blobs[f"/blob/{found['id']}/.manifest"]
                edges = [  # References are listed too: the client fetches only what is.
                    {"node": {"name": n, "directUrl": self.url(found["id"], n)}}
                    for n in json.loads(manifest)["contents"]
                ]
                files = {"pageInfo": {"endCursor": None, "hasNextPage": False}, "edges": edges}
                collection = {
                    "__typename": "ArtifactSequence",
                    "artifactMembership": {"files": files},
                }
                return {"project": {"artifactCollection": collection}}
        return {}

    def find(self, name, alias):
        for artifact in reversed(self.server.artifacts):
            aliases = [f"v{artifact['id']}", *(entry["alias"] for entry in artifact["aliases"])]
            if (
                artifact["committed"]
                and artifact["artifactCollectionName"] == name
                and alias in aliases
            ):
                return artifact
        return None

    def collection(self, artifact):
        project = {"id": "p", "internalId": "p", "name": "calib", "entity": {"name": ENTITY}}
        return {
            "__typename": "ArtifactSequence",
            "name": artifact["artifactCollectionName"],
            "project": project,
        }

    def membership(self, artifact):
        return {
            "__typename": "ArtifactCollectionMembership",
            "id": "m",
            "versionIndex": int(artifact["id"]),
            "createdAt": "2026-01-01T00:00:00",
            "aliases": [],
            "artifactCollection": self.collection(artifact),
            "artifact": self.describe(artifact),
        }

    def describe(self, artifact):
        unset = ("description", "updatedAt", "commitHash", "historyStep")
        return dict.fromkeys(unset) | {
            "__typename": "Artifact",
            "id": artifact["id"],
            "artifactSequence": self.collection(artifact),
            "versionIndex": int(artifact["id"]),
            "artifactType": {"name": artifact["artifactTypeName"]},
            "metadata": artifact.get("metadata"),
            "ttlDurationSeconds": -2,
            "ttlIsInherited": False,
            "tags": [],
            "aliases": [],
            "state": "COMMITTED",
            "size": 1,
            "digest": artifact["digest"],
            "digestAlgorithm": "MANIFEST_MD5",
            "fileCount": len(artifact["files"]),
            "createdAt": "2026-01-01T00:00:00",
        }

"""A Hugging Face repository, pinned to one commit and downloaded file by file."""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import huggingface_hub
from huggingface_hub.errors import (
    DisabledRepoError,
    GatedRepoError,
    HfHubHTTPError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_backoff,
)

from calib.base.errors import CalibError, first_line
from calib.base.notices import log
from calib.files.cache import recall, remember
from calib.files.listing import Kind, Source

_COMPLETE_LISTING = 50_000  # Past this many files, a repository's summary may leave some out.
_RETRIES = 3

Listing = tuple[str, list[str]]
"""A commit, and the names of all its files."""


class Repository(Source):
    def __init__(
        self,
        repo_id: str,
        kind: Kind,
        commit: str,
        names: list[str],
        key: str = "its location",
        revision: str | None = None,
    ) -> None:
        """`key` is the setting that errors name, and `revision` is what was asked for."""
        self.label, self.kind, self.commit = repo_id, kind, commit
        self._names = {name for name in names if "/." not in f"/{name}"}
        self._key, self._revision = key, revision

    def at_tag(self, tag: str) -> Source:
        if self._revision:
            return self
        try:
            listing = _listing(self.label, tag, self.kind)
        except Exception as error:
            if isinstance(error, RevisionNotFoundError) or _answer(error) is None:
                return self
            raise CalibError(
                f"Hugging Face did not say whether {self.label} has the tag {tag}. "
                f"{_explain(error)} Or do without: {self._key}={self.label}@main"
            ) from error
        return Repository(self.label, self.kind, *listing, self._key, tag)

    def walk(self, under: str = "", depth: int = 8) -> list[str]:
        prefix = f"{under}/" if under else ""
        below = (name for name in self._names if name.startswith(prefix))
        return sorted(name for name in below if name.count("/", len(prefix)) < depth)

    def _has(self, name: str) -> bool:
        return name in self._names

    def is_on_disk(self, name: str) -> bool:
        found = huggingface_hub.try_to_load_from_cache(
            self.label, name, revision=self.commit, repo_type=self.kind
        )
        return isinstance(found, str)

    def _fetch(self, name: str) -> Path:
        if not self.is_on_disk(name):
            log.info("Downloading %s from %s", name, self.label)
        try:
            path = huggingface_hub.hf_hub_download(
                self.label, name, revision=self.commit, repo_type=self.kind
            )
        except Exception as error:  # The client lets its HTTP library's errors through.
            raise CalibError(
                f"Could not download {name} from {self.label}. {_explain(error)} "
                f"Or give a local copy as {self._key}."
            ) from error
        return Path(path)


def open_repository(repo_id: str, revision: str | None, kind: Kind, key: str) -> Source:
    try:
        return Repository(repo_id, kind, *_listing(repo_id, revision, kind), key, revision)
    except RevisionNotFoundError:
        raise CalibError(f"{repo_id} has no revision '{revision}'. Correct the revision.") from None
    except Exception as error:
        if _is_unknown_repository(error):
            raise CalibError(
                f"{key}={repo_id} is neither a folder here nor a Hugging Face {kind} that you can "
                "read. Correct the name, or run `hf auth login` if it is private."
            ) from None
        instead = f"Or give a local copy as {key}."
        if snapshot := _snapshot(repo_id, revision, kind):
            instead = (
                "The cache holds some of its files, but no list that shows them to be all. "
                f"If you know that they are, give {key}={shlex.quote(str(snapshot))}"
            )
        raise CalibError(
            f"{key}={repo_id} is not a folder here, and Hugging Face did not provide it. "
            f"{_explain(error)} {instead}"
        ) from error


def _listing(repo_id: str, revision: str | None, kind: Kind) -> Listing:
    """The hub's listing. If the hub fails, the last one seen is used without waiting."""
    seen = _last_seen(repo_id, revision, kind)
    try:
        listing = _ask_hub(repo_id, revision, kind, retries=0 if seen else _RETRIES)
    except Exception as error:
        if not seen or isinstance(error, RevisionNotFoundError) or _is_unknown_repository(error):
            raise
        log.info("The cached %s is used. %s", repo_id, _explain(error))
        return seen
    for alias in (revision, listing[0]):
        remember("hub", (repo_id, kind, alias), listing)
    return listing


def _ask_hub(repo_id: str, revision: str | None, kind: Kind, retries: int) -> Listing:
    """This is the request of `HfApi.repo_info`, which does not ask a busy hub again."""
    api = huggingface_hub.HfApi()
    url = f"{api.endpoint}/api/{kind}s/{repo_id}"
    url += f"/revision/{quote(revision, safe='')}" if revision else ""
    response = http_backoff(
        "GET",
        url,
        max_retries=retries,
        retry_on_exceptions=(),
        headers=build_hf_headers(),
        timeout=20,
    )
    hf_raise_for_status(response)
    info = response.json()
    names = [sibling["rfilename"] for sibling in info.get("siblings") or ()]
    if not 0 < len(names) < _COMPLETE_LISTING:
        names = api.list_repo_files(repo_id, revision=info["sha"], repo_type=kind)
    return info["sha"], names


def _last_seen(repo_id: str, revision: str | None, kind: Kind) -> Listing | None:
    """The cached files alone do not make a listing, since an optional file may be missing."""
    for alias in (revision,) if revision not in (None, "main") else (revision, None, "main"):
        if listing := recall("hub", (repo_id, kind, alias), tuple[str, list[str]]):
            return listing
    if snapshot := _snapshot(repo_id, revision, kind):
        with suppress(Exception):  # `hf download` leaves a list; fetching single files does not.
            files = huggingface_hub.get_cached_repo_tree(repo_id, revision=revision, repo_type=kind)
            return snapshot.name, [file.path for file in files]
    return None


def _snapshot(repo_id: str, revision: str | None, kind: Kind) -> Path | None:
    """The folder, named after its commit, in which any program's downloads are cached."""
    with suppress(Exception):
        folder = huggingface_hub.snapshot_download(
            repo_id, revision=revision, repo_type=kind, local_files_only=True, ignore_patterns="*"
        )
        return Path(folder)
    return None


def _explain(error: BaseException) -> str:
    """Why a request to the hub failed and what to do about it, as sentences."""
    if answer := _answer(error):
        return _explain_answer(answer)
    if any(isinstance(cause, OfflineModeIsEnabled) for cause in _causes(error)):
        return "HF_HUB_OFFLINE forbids asking the hub. Unset it to download."
    if isinstance(error, OSError) and error.errno:
        return f"{first_line(error)} Make room in the cache, or move it with HF_HOME."
    cause = first_line(error.__cause__ or error)
    return f"The hub is out of reach: {cause} Check the connection, and HF_ENDPOINT if it is set."


def _explain_answer(answer: HfHubHTTPError) -> str:
    status = answer.response.status_code
    reason = " ".join((answer.server_message or answer.response.reason_phrase).split())
    said = f"The hub answered {status}: {reason.rstrip('.')}."
    if isinstance(answer, GatedRepoError):
        return "It is gated. Accept its terms on Hugging Face, and run `hf auth login`."
    if isinstance(answer, DisabledRepoError):
        return said
    if status == 401:
        return (
            f"{said} Your token is missing, expired or revoked. Run `hf auth login --force`, and "
            "correct HF_TOKEN if it is set, since that comes first."
        )
    if status == 403:
        return (
            f"{said} A fine-grained token needs the permission to read this repository, or "
            "public gated ones. Grant it in the token's settings, or log in with a read token."
        )
    return f"{said} Try again later." if status == 429 or status >= 500 else said


def _is_unknown_repository(error: BaseException) -> bool:
    return isinstance(error, RepositoryNotFoundError) and not isinstance(error, GatedRepoError)


def _answer(error: BaseException) -> HfHubHTTPError | None:
    """The client reports most refusals as a bad connection, with the hub's answer as the cause."""
    return next((cause for cause in _causes(error) if isinstance(cause, HfHubHTTPError)), None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__

"""A Hugging Face repository, pinned to one commit and downloaded file by file."""

import shlex
import time
from contextlib import suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import RevisionNotFoundError

from calib.base.errors import CalibError
from calib.base.notices import log
from calib.files.cache import recall, remember
from calib.files.hub_failures import explain, is_out_of_reach, is_unknown_repository, retry_delay
from calib.files.listing import Kind, Source

_COMPLETE_LISTING = 50_000  # Past this many files, a repository's summary may leave some out.
_RETRY_SECONDS = (1, 2, 4)
_LONGEST_WAIT = 60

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
            if isinstance(error, RevisionNotFoundError) or is_out_of_reach(error):
                return self
            raise CalibError(
                f"Hugging Face did not say whether {self.label} has the tag {tag}. "
                f"{explain(error)} Or do without: {self._key}={self.label}@main"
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
                f"Could not download {name} from {self.label}. {explain(error)} "
                f"Or give a local copy as {self._key}."
            ) from error
        return Path(path)


def open_repository(repo_id: str, revision: str | None, kind: Kind, key: str) -> Source:
    try:
        return Repository(repo_id, kind, *_listing(repo_id, revision, kind), key, revision)
    except RevisionNotFoundError:
        raise CalibError(f"{repo_id} has no revision '{revision}'. Correct the revision.") from None
    except Exception as error:
        if is_unknown_repository(error):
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
            f"{explain(error)} {instead}"
        ) from error


def _listing(repo_id: str, revision: str | None, kind: Kind) -> Listing:
    """As the hub gives it now or, when the hub fails, as last seen."""
    pauses = iter(_RETRY_SECONDS)
    while True:
        try:
            listing = _ask_hub(repo_id, revision, kind)
        except Exception as error:
            if isinstance(error, RevisionNotFoundError) or is_unknown_repository(error):
                raise
            if seen := _last_seen(repo_id, revision, kind):
                log.info("The cached %s is used. %s", repo_id, explain(error))
                return seen
            asked, pause = retry_delay(error), next(pauses, None)
            if asked is None or pause is None or asked > _LONGEST_WAIT:
                raise
            log.info("Hugging Face is busy. Asking again in %d s.", max(asked, pause))
            time.sleep(max(asked, pause))
        else:
            for alias in (revision, listing[0]):
                remember("hub", (repo_id, kind, alias), listing)
            return listing


def _ask_hub(repo_id: str, revision: str | None, kind: Kind) -> Listing:
    api = huggingface_hub.HfApi()
    info = api.repo_info(repo_id, revision=revision, repo_type=kind, timeout=20)
    names = [sibling.rfilename for sibling in getattr(info, "siblings", None) or ()]
    if not 0 < len(names) < _COMPLETE_LISTING:
        names = api.list_repo_files(repo_id, revision=info.sha, repo_type=kind)
    return str(info.sha), names


def _last_seen(repo_id: str, revision: str | None, kind: Kind) -> Listing | None:
    """Never the files that happen to be cached: an optional one might be among the others."""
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

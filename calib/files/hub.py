"""A Hugging Face repository, pinned to one commit and downloaded file by file."""

import logging
from contextlib import suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from calib.base.errors import CalibError, first_line
from calib.files.cache import recall, remember
from calib.files.source import Folder, Kind, Source

log = logging.getLogger(__name__)
_COMPLETE_LISTING = 50_000  # Past this many files, a repository's summary may leave some out.


class Repository(Source):
    def __init__(self, repo_id: str, kind: Kind, commit: str, names: list[str]) -> None:
        self.label, self.kind, self.commit = repo_id, kind, commit
        self._names = {name for name in names if "/." not in f"/{name}"}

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
        except GatedRepoError:
            raise CalibError(
                f"{self.label} is gated. Accept its terms on Hugging Face and run `hf auth login`."
            ) from None
        except Exception as error:  # The client lets its HTTP library's errors through.
            raise CalibError(
                f"Could not download {name} from {self.label}: {first_line(error)} "
                "Check the connection and the free space, then run the command again."
            ) from error
        return Path(path)


def open_repository(repo_id: str, revision: str | None, kind: Kind, key: str) -> Source:
    """The repository as the hub lists it now or, when the hub is out of reach, as last seen."""
    try:
        commit, names = _ask_hub(repo_id, revision, kind)
    except RevisionNotFoundError:
        raise CalibError(f"{repo_id} has no revision '{revision}'. Correct the revision.") from None
    except RepositoryNotFoundError:
        raise CalibError(
            f"{key}={repo_id} is neither a folder here nor a Hugging Face {kind} that you can "
            "read. Correct the name, or run `hf auth login` if it is private."
        ) from None
    except Exception as error:
        if source := _last_seen(repo_id, revision, kind):
            log.info("Hugging Face is out of reach, so the cached %s is used.", repo_id)
            return source
        raise CalibError(
            f"{key}={repo_id} is not a folder here, and Hugging Face did not provide it: "
            f"{first_line(error)} Check the connection, or give a local folder."
        ) from error
    for alias in (revision, commit):
        remember("hub", (repo_id, kind, alias), (commit, names))
    return Repository(repo_id, kind, commit, names)


def _ask_hub(repo_id: str, revision: str | None, kind: Kind) -> tuple[str, list[str]]:
    api = huggingface_hub.HfApi()
    info = api.repo_info(repo_id, revision=revision, repo_type=kind, timeout=20)
    names = [sibling.rfilename for sibling in getattr(info, "siblings", None) or ()]
    if not 0 < len(names) < _COMPLETE_LISTING:
        names = api.list_repo_files(repo_id, revision=info.sha, repo_type=kind)
    return str(info.sha), names


def _last_seen(repo_id: str, revision: str | None, kind: Kind) -> Source | None:
    if listing := recall("hub", (repo_id, kind, revision), tuple[str, list[str]]):
        return Repository(repo_id, kind, *listing)
    with suppress(Exception):  # Another program may have downloaded it.
        folder = huggingface_hub.snapshot_download(
            repo_id, revision=revision, repo_type=kind, local_files_only=True
        )
        return Folder(Path(folder))
    return None

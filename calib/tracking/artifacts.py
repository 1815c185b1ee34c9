"""Sets and compact policies as artifacts: files that travel together, listed by one of them.

An upload to W&B makes no second copy of them, and a download is verified.
"""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING, Any

from calib.base.errors import CalibError, DamagedDataError
from calib.base.exhaustion import explaining_a_full_disk
from calib.base.notices import log
from calib.base.terminal import format_size
from calib.contracts.sample import Attention
from calib.files.cache import cache_folder, recall, remember
from calib.files.compact import find_manifest, read_manifest, verify_compact
from calib.files.fingerprints import fingerprint
from calib.files.publishing import publish, publishing_in, require_free, require_space
from calib.sets.calibration_set import CalibrationSet
from calib.sets.locate import NotASetError, existing_path, find_metadata, open_set
from calib.sets.metadata import read_metadata
from calib.sets.verify import require_intact
from calib.tracking.runs import WANDB_SCHEME, TrackingOptions, require_login, start_run

if TYPE_CHECKING:
    from wandb import Artifact, Run

UPLOAD_LIMIT = 2 * 10**9
_SLOWEST_UPLOAD = 10**5  # bytes a second; an upload slower than this counts as hung


@dataclass(frozen=True)
class Stored:
    kind: str
    """The type of its W&B artifact."""
    noun: str
    name: str
    id: str
    index: Path
    files: list[str]
    """The names of all its files, relative to the index's folder. The index comes last."""
    size: int
    summary: dict[str, Any]
    """The index without its lists of files, episodes and tensors, which can be very long."""


def find_index(path: Path) -> Path | None:
    """The file that lists the set or the compact policy which a folder or a file stands for."""
    return find_metadata(path) or find_manifest(path)


def is_policy(index: Path | None) -> bool:
    return index is not None and find_metadata(index) is None


def require_whole(index: Path) -> None:
    if is_policy(index):
        verify_compact(index.parent)
    else:
        require_intact(index)


def read_stored(index: Path) -> Stored:
    return _stored_policy(index) if is_policy(index) else _stored_set(index)


def _stored_policy(index: Path) -> Stored:
    manifest = read_manifest(index)
    made = {k: v for k, v in manifest.provenance.items() if k not in ("allocation", "exceptions")}
    return Stored(
        kind="model",
        noun="policy",
        name=made.get("name") or made["family"],
        id=fingerprint(manifest.model_dump(include={"files", "model"}))[:16],
        index=index,
        files=[*manifest.files, index.name],
        size=manifest.size,
        summary=manifest.model_dump(include={"format", "version", "model"}) | {"provenance": made},
    )


def _stored_set(index: Path) -> Stored:
    metadata = read_metadata(index)
    provenance = metadata.provenance.as_dict(without={"datasets"})
    datasets = [d.as_dict(without={"episodes", "left_out"}) for d in metadata.provenance.datasets]
    shortened = {
        "provenance": provenance | {"datasets": datasets},
        "set": metadata.set.as_dict(without={"storage"}),
    }
    return Stored(
        kind="calibration-set",
        noun="set",
        name=metadata.artifact_name,
        id=metadata.set.id,
        index=index,
        files=[*metadata.files, index.name],
        size=metadata.size,
        summary=metadata.as_dict(without={"files", "provenance"}) | shortened,
    )


def load_set(location: str | PathLike[str], attention: Attention | None = None) -> CalibrationSet:
    """Open a set that is on this machine or in W&B."""
    path = local_path(location)
    try:
        return open_set(path, attention)
    except NotASetError:
        if not is_policy(find_index(path)):
            raise
    raise NotASetError(
        f"{location} is a compact policy, not a set. Give it as model.checkpoint=, or to "
        "calib.load_policy."
    )


def local_path(location: str | PathLike[str]) -> Path:
    """Where a set or a policy lies on this machine, after a download if it is in W&B."""
    in_wandb = str(location).startswith(WANDB_SCHEME)
    return _pull_into_cache(str(location)) if in_wandb else existing_path(location)


def attach(run: "Run", index: Path, how: str) -> None:
    """Log a job's result, as `wandb.artifact` asks. A failed upload costs only a warning."""
    if how == "none":
        return
    try:
        address = _log_artifact(run, read_stored(index), how)
    except CalibError as error:
        log.warning("%s", error)
    else:
        if not run.offline:
            print(f"Artifact: {WANDB_SCHEME}{address}")


def _log_artifact(run: "Run", stored: Stored, how: str) -> str:
    import wandb

    if how == "auto" and stored.size > UPLOAD_LIMIT:
        how = "reference"
        log.info(
            "The %s is %s, so W&B gets a reference to it. `calib push` uploads the files.",
            *(stored.noun, format_size(stored.size)),
        )
    name = re.sub(r"[^A-Za-z0-9_.-]", "-", stored.name)[:128]
    artifact = wandb.Artifact(name, type=stored.kind, metadata=stored.summary)
    for file in stored.files:
        path = stored.index.parent / file
        if how == "reference":
            # Without W&B's own checksum, its client refuses every download.
            artifact.add_reference(path.as_uri(), file, checksum=True)
        else:
            artifact.add_file(str(path), file, policy="immutable", skip_cache=True)
    logged = run.log_artifact(artifact, aliases=[stored.id])
    if not run.offline:
        try:
            logged.wait(timeout=120 + stored.size // _SLOWEST_UPLOAD)
        except Exception as error:  # Only waiting reveals a failed upload.
            raise CalibError(
                f"The upload to W&B failed: {error} The {stored.noun} is kept. "
                f"Retry with: calib push {quote(str(stored.index))}"
            ) from error
    return f"{run.entity}/{run.project}/{name}:{stored.id}"


def push(path: Path, options: TrackingOptions) -> str:
    if (index := find_index(path)) is None:
        name = open_set(path).name
        raise CalibError(f"{name} has no checksums. Run `calib convert` on it first.")
    require_login()
    require_whole(index)
    stored = read_stored(index)
    with _explained("The upload to W&B failed"):
        run = start_run(options, "online", name=f"push {stored.name}", job_type="push")
        address = None
        try:  # `with run` would print a traceback.
            address = _log_artifact(run, stored, "upload")
        finally:
            run.finish(int(address is None))
    return address


def pull(address: str, folder: Path, overwrite: bool = False) -> Path:
    """Download a set or a policy into `folder`, verify it, and return its index.

    It replaces an earlier download in that folder, and other files only with `overwrite`.
    """
    return _download(_find(address), folder, overwrite)


def _pull_into_cache(address: str) -> Path:
    artifact = _find(address)
    folder = cache_folder() / "sets" / re.sub(r"\W", "", artifact.digest)
    if folder.is_dir() and (found := find_index(folder)):
        with suppress(DamagedDataError):
            require_whole(found)
            return found
    return _download(artifact, folder, True)


def _find(address: str) -> "Artifact":
    import wandb

    address = address.removeprefix(WANDB_SCHEME)
    if not re.fullmatch(r"[^/:]+/[^/:]+/[^/:]+(:[^/:]+)?", address):
        raise CalibError(f"'{address}' is not a W&B address. Write ENTITY/PROJECT/NAME:ALIAS.")
    require_login()
    with _explained(f"W&B did not provide {address}"):
        artifact: Artifact = wandb.Api(timeout=30).artifact(
            address if ":" in address else f"{address}:latest"
        )
    return artifact


def _download(artifact: "Artifact", folder: Path, overwrite: bool) -> Path:
    require_space([(folder, artifact.size)], f"The download of {artifact.name}", "Free some space.")
    folder.mkdir(parents=True, exist_ok=True)
    # A fresh folder, because the client keeps any file that already has the right size.
    fresh = Path(tempfile.mkdtemp(prefix=".", suffix=".download", dir=folder))
    try:
        with _explained(f"The download of {artifact.name} failed"), explaining_a_full_disk(folder):
            artifact.download(str(fresh), skip_cache=True)
        if (found := find_index(fresh)) is None or found.parent != fresh:
            raise DamagedDataError(
                f"{artifact.name} is not a set or a compact policy. Check the artifact's name."
            )
        require_whole(found)
        target = folder / found.name
        names, new_id = _files_of(found)
        with publishing_in(folder):
            earlier, earlier_id = _files_of(target)
            in_wandb = earlier_id in (new_id, recall("pulled", str(target), str))
            if not overwrite:
                require_free(folder, set(names) - set(earlier if in_wandb else ()), "--overwrite")
            for name in names:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
            publish(fresh, folder, names, earlier)
        remember("pulled", str(target), new_id)
        return target
    finally:
        shutil.rmtree(fresh, ignore_errors=True)


def _files_of(index: Path) -> tuple[list[str], str]:
    """The names of the files that an index lists, and its id. Both are empty without an index."""
    try:
        stored = read_stored(index)
    except (CalibError, OSError):
        return [], ""
    return stored.files, stored.id


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        with explaining_a_full_disk():
            yield
    except CalibError:
        raise
    except Exception as error:  # The client's errors share no base class.
        raise CalibError(
            f"{what}: {str(error).rstrip('.')}. Check the name, your access and the connection."
        ) from error

"""Sets as W&B artifacts: uploaded without a second copy, and verified when downloaded."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING, Any

from calib.base.errors import CalibError, DamagedDataError
from calib.base.notices import log
from calib.base.terminal import format_size
from calib.contracts.sample import Attention
from calib.files.cache import cache_folder, recall, remember
from calib.files.publishing import publish, publishing_in, require_free
from calib.sets.calibration_set import CalibrationSet
from calib.sets.locate import existing_path, find_metadata, open_set
from calib.sets.metadata import Metadata, read_metadata
from calib.sets.verify import find_damage, require_intact
from calib.tracking.options import TrackingOptions
from calib.tracking.runs import require_login, start_run

if TYPE_CHECKING:
    from wandb import Artifact, Run

WANDB_SCHEME = "wandb://"
ARTIFACT_TYPE = "calibration-set"
UPLOAD_LIMIT = 2 * 10**9
_SLOWEST_UPLOAD = 10**5  # bytes a second; an upload slower than this counts as hung


def load_set(location: str | PathLike[str], attention: Attention | None = None) -> CalibrationSet:
    """Open a set that is on this machine or in W&B."""
    return open_set(local_path(location), attention)


def local_path(location: str | PathLike[str]) -> Path:
    """Where a set lies on this machine, after a download if it is in W&B."""
    in_wandb = str(location).startswith(WANDB_SCHEME)
    return _pull_into_cache(str(location)) if in_wandb else existing_path(location)


def log_set(run: "Run", samples: CalibrationSet, how: str) -> str:
    """Attach a set to a run, and return its address. `how` is a value of `wandb.artifact`."""
    import wandb

    if samples.metadata_path is None:
        raise CalibError(f"{samples.name} has no checksums. Run `calib convert` on it first.")
    metadata, size = samples.record, samples.record.size
    if how == "auto" and size > UPLOAD_LIMIT:
        how = "reference"
        log.info(
            "The set is %s, so W&B gets a reference to it. `calib push` uploads the files.",
            format_size(size),
        )
    name = re.sub(r"[^A-Za-z0-9_.-]", "-", samples.name)[:128]
    artifact = wandb.Artifact(name, type=ARTIFACT_TYPE, metadata=_summary(metadata))
    for path in (samples.metadata_path, *(samples.path / file for file in metadata.files)):
        if how == "reference":
            # Without W&B's own checksum, its client refuses every download.
            artifact.add_reference(path.as_uri(), path.name, checksum=True)
        else:
            artifact.add_file(str(path), path.name, policy="immutable", skip_cache=True)
    logged = run.log_artifact(artifact, aliases=[metadata.set.id])
    if not run.offline:
        try:
            logged.wait(timeout=120 + size // _SLOWEST_UPLOAD)
        except Exception as error:  # Only waiting reveals a failed upload.
            raise CalibError(
                f"The upload to W&B failed: {error} The set is kept. "
                f"Retry with: calib push {quote(str(samples.metadata_path))}"
            ) from error
    return f"{run.entity}/{run.project}/{name}:{metadata.set.id}"


def _summary(metadata: Metadata) -> dict[str, Any]:
    """The metadata without its lists of files and episodes, which can be very long."""
    provenance = metadata.provenance.as_dict(without={"datasets"})
    datasets = [d.as_dict(without={"episodes", "left_out"}) for d in metadata.provenance.datasets]
    return metadata.as_dict(without={"files", "provenance"}) | {
        "provenance": provenance | {"datasets": datasets},
        "set": metadata.set.as_dict(without={"storage"}),
    }


def push(samples: CalibrationSet, options: TrackingOptions) -> str:
    require_login()
    if samples.metadata_path:
        require_intact(samples.metadata_path)
    with _explained("The upload to W&B failed"):
        run = start_run(options, "online", name=f"push {samples.name}", job_type="push")
        address = None
        try:  # Not `with run`, which prints a traceback.
            address = log_set(run, samples, "upload")
        finally:
            run.finish(int(address is None))
    return address


def pull(address: str, folder: Path, overwrite: bool = False) -> Path:
    """Download a set into `folder`, verify it, and return its metadata file.

    A set that was itself pulled there is replaced. Other files are, only with `overwrite`.
    """
    return _download(_find(address), folder, overwrite)


def _pull_into_cache(address: str) -> Path:
    artifact = _find(address)
    folder = cache_folder() / "sets" / re.sub(r"\W", "", artifact.digest)
    found = find_metadata(folder) if folder.is_dir() else None
    return found if found and not find_damage(found) else _download(artifact, folder, True)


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
    folder.mkdir(parents=True, exist_ok=True)
    # A fresh folder, because the client keeps any file that already has the right size.
    fresh = Path(tempfile.mkdtemp(prefix=".", suffix=".download", dir=folder))
    try:
        with _explained(f"The download of {artifact.name} failed"):
            artifact.download(str(fresh), skip_cache=True)
        if (found := find_metadata(fresh)) is None:
            raise DamagedDataError(f"{artifact.name} is not a set. Check the artifact's name.")
        require_intact(found)
        target = folder / found.name
        names, new_id = _files_of(found)
        with publishing_in(folder):
            earlier, earlier_id = _files_of(target)
            in_wandb = earlier_id in (new_id, recall("pulled", str(target), str))
            if not overwrite:
                require_free(folder, set(names) - set(earlier if in_wandb else ()), "--overwrite")
            publish(fresh, folder, names, earlier)
        remember("pulled", str(target), new_id)
        return target
    finally:
        shutil.rmtree(fresh, ignore_errors=True)


def _files_of(metadata_path: Path) -> tuple[list[str], str]:
    """A set's file names and its id; nothing if no set is there."""
    try:
        metadata = read_metadata(metadata_path)
    except (CalibError, OSError):
        return [], ""
    return [*metadata.files, metadata_path.name], metadata.set.id


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except CalibError:
        raise
    except Exception as error:  # The client's errors share no base class.
        raise CalibError(
            f"{what}: {str(error).rstrip('.')}. Check the name, your access and the connection."
        ) from error

"""One W&B run per job, which never prompts, never hangs and never costs the result."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING, Any

from calib.base.errors import CalibError
from calib.base.notices import log
from calib.tracking.options import TrackingOptions

if TYPE_CHECKING:
    from wandb import Run, Table

_DEFAULT_PROJECT = "calib"
_CONNECT_SECONDS = 15
_FINISH_SECONDS = 60


def is_logged_in() -> bool:
    import wandb

    with redirect_stderr(StringIO()):
        try:
            return bool(wandb.login(prompt=False, verify=False))
        except (wandb.Error, ValueError, OSError):  # Its settings may be invalid or unreadable.
            return False


def require_login() -> None:
    if not is_logged_in():
        raise CalibError("You are not logged in to W&B. Run `wandb login`, or set WANDB_API_KEY.")


def table(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> "Table":
    import wandb

    return wandb.Table(list(columns), [list(row) for row in rows])


@contextmanager
def open_run(options: TrackingOptions, mode: str, **about: Any) -> Iterator["Run"]:
    import wandb

    settings = wandb.Settings(
        silent=True,
        console="off",
        save_code=False,
        disable_job_creation=True,
        init_timeout=float(os.environ.get("WANDB_INIT_TIMEOUT", _CONNECT_SECONDS)),
        finish_timeout=_FINISH_SECONDS,
        # Runs start when the work is over, so the machine's load says nothing.
        x_disable_stats=True,
        x_graphql_retry_max=3,
        x_file_transfer_retry_max=3,
    )
    run = wandb.init(
        reinit="create_new",
        mode="online" if mode == "online" else "offline",
        entity=options.entity,
        project=options.project or os.environ.get("WANDB_PROJECT") or _DEFAULT_PROJECT,
        dir=os.environ.get("WANDB_DIR") or Path("outputs").absolute(),
        settings=settings,
        **about,
    )
    exit_code = 1
    try:  # Not `with run`, which prints a traceback.
        yield run
        exit_code = 0
    finally:
        run.finish(exit_code)


def track(
    options: TrackingOptions,
    fill: Callable[["Run"], None],
    *,
    name: str,
    job_type: str,
    group: str | None,
    config: Mapping[str, Any],
) -> str:
    """Record a run that `fill` logs to, and say in a few words where it went."""
    asked = options.asked_mode
    if asked == "disabled":
        return "disabled"
    modes = ["offline"]
    if asked != "offline" and is_logged_in():
        modes.insert(0, "online")
    elif asked == "online":
        log.warning("You are not logged in to W&B, so the run is kept offline. Run `wandb login`.")
    for mode in modes:
        try:
            about = {"name": name, "job_type": job_type, "group": group, "config": dict(config)}
            with open_run(options, mode, **about) as run:
                fill(run)
                sync = f"offline; to upload it: wandb sync {quote(str(Path(run.dir).parent))}"
                return sync if run.offline else str(run.url)
        except Exception as error:  # The files are finished, and matter more than any W&B error.
            log.warning("W&B failed in %s mode: %s The files are complete.", mode, error)
    return "failed"

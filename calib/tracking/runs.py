"""One W&B run per job, which never prompts, never hangs and never costs the result."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from io import StringIO
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING, Any, Literal

from calib.base.errors import CalibError
from calib.base.installs import is_robots_install, require_full_install
from calib.base.notices import log
from calib.base.options import Options
from calib.base.paths import user_path
from calib.base.terminal import printable

if TYPE_CHECKING:
    from wandb import Run

_DEFAULT_PROJECT = "calib"
_CONNECT_SECONDS = 15
_FINISH_SECONDS = 60
WANDB_SCHEME = "wandb://"


class TrackingOptions(Options):
    """The `wandb.*` keys."""

    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    entity: str | None = None
    project: str | None = None
    artifact: Literal["auto", "upload", "reference", "none"] = "auto"

    @property
    def asked_mode(self) -> str:
        """The mode that the user chose, by key or by environment; else `auto`."""
        if self.mode in ("online", "offline"):
            require_full_install(f"wandb.mode={self.mode}")
        if self.mode != "auto":
            return self.mode
        if is_robots_install():
            return "disabled"
        chosen = os.environ.get("WANDB_MODE") or "auto"
        return {"dryrun": "offline", "run": "online"}.get(chosen, chosen)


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


def start_run(options: TrackingOptions, mode: str, **about: Any) -> "Run":
    import wandb

    settings = wandb.Settings(
        silent=True,
        console="off",
        save_code=False,
        disable_job_creation=True,
        init_timeout=float(os.environ.get("WANDB_INIT_TIMEOUT", _CONNECT_SECONDS)),
        finish_timeout=_FINISH_SECONDS,
        x_disable_stats=True,  # Its monitor also probes a cloud's metadata service.
        x_graphql_retry_max=3,
        x_file_transfer_retry_max=3,
    )
    # On a full disk, Python would print a traceback for each line of W&B's debug log.
    logging.raiseExceptions = False
    folder = user_path(os.environ.get("WANDB_DIR") or "outputs")
    folder.mkdir(parents=True, exist_ok=True)
    return wandb.init(
        reinit="create_new",
        mode="online" if mode == "online" else "offline",
        entity=options.entity,
        project=options.project or os.environ.get("WANDB_PROJECT") or _DEFAULT_PROJECT,
        dir=folder,
        settings=settings,
        **about,
    )


class Tracker:
    """A job's run. No method raises: the work matters more than any error of W&B's.

    `modes` are tried in turn until one works. Without any, nothing is logged.
    """

    def __init__(
        self, options: TrackingOptions | None = None, modes: Sequence[str] = (), **about: Any
    ) -> None:
        self._options, self._modes, self._about = options or TrackingOptions(), list(modes), about
        self._run: Run | None = None
        self._start()

    def log(self, figures: Mapping[str, Any]) -> None:
        """Add a step to the run's charts."""
        self.record(lambda run: run.log(dict(figures)))

    def record(self, fill: Callable[["Run"], object]) -> None:
        """Let `fill` log to the run. If an online run fails, an offline one takes its place."""
        while self._run is not None:
            try:
                fill(self._run)
                return
            except Exception as error:
                self._give_up_mode(error)
                with suppress(Exception):
                    self._run.finish(1)
                self._start()

    def finish(self, failed: bool) -> str:
        """End the run, and say in a few words where it went."""
        if (run := self._run) is None:
            return "failed"
        try:
            sync = f"offline; to upload it: wandb sync {quote(str(Path(run.dir).parent))}"
            where = sync if run.offline else str(run.url)
            run.finish(int(failed))
        except Exception as error:
            self._give_up_mode(error)
            return "failed"
        return where

    def _start(self) -> None:
        self._run = None
        while self._modes and self._run is None:
            try:
                self._run = start_run(self._options, self._modes[0], **self._about)
            except Exception as error:
                self._give_up_mode(error)

    def _give_up_mode(self, error: Exception) -> None:
        mode, cause = self._modes.pop(0), str(error).rstrip(".")
        log.warning("W&B failed in %s mode: %s. The job is not affected.", mode, cause)


@contextmanager
def tracked(options: TrackingOptions, **about: Any) -> Iterator[Tracker]:
    """A run that lasts as long as the block, and is marked failed if the block fails.

    `about` goes to `wandb.init`: the run's name, job_type, group and config.
    """
    modes = _modes_to_try(options.asked_mode)
    tracker = Tracker(options, modes, **about)
    try:
        yield tracker
    except BaseException as error:
        reason = printable(error) or type(error).__name__
        tracker.record(lambda run: run.summary.update({"error": reason}))
        tracker.finish(failed=True)
        raise
    print("W&B:", tracker.finish(failed=False) if modes else "disabled")


def _modes_to_try(asked: str) -> list[str]:
    if asked == "disabled":
        return []
    if asked != "offline" and is_logged_in():
        return ["online", "offline"]
    if asked == "online":
        log.warning("You are not logged in to W&B, so the run is kept offline. Run `wandb login`.")
    return ["offline"]

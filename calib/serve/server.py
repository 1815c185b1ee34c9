"""From the settings of `calib serve` to a server that listens, and to its orderly end."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from threading import Thread, Timer
from typing import Any

from calib.base.errors import CalibError
from calib.base.notices import log
from calib.base.paths import user_path
from calib.base.runtime import resolve_runtime
from calib.base.terminal import print_table
from calib.contracts.grippers import (
    has_open_x_gripper,
    may_have_converted_gripper,
    require_fitting_gripper,
)
from calib.contracts.processor import Processor
from calib.policy.model import PolicyModel
from calib.policy.policy import Policy
from calib.policy.recognition import open_model
from calib.serve.door import Door
from calib.serve.layouts import Layout
from calib.serve.openpi import openpi_server
from calib.serve.openvla import OpenVlaServer
from calib.serve.recorder import Recorder
from calib.serve.service import Service
from calib.serve.settings import AS_TRAINED, ServeSettings

_REPORT_SECONDS = 30
_PARTING_SECONDS = 3


def serve(
    settings: ServeSettings, api_key: str | None, report: Callable[[Mapping[str, Any]], None]
) -> dict[str, Any]:
    """Until Ctrl-C or SIGTERM. `report` gets the figures so far, and the last are returned."""
    with ExitStack() as stack:
        door = stack.enter_context(Door(settings, api_key))
        service = stack.enter_context(prepared(settings))
        with listening(service, door) as accepting, suppress(KeyboardInterrupt):
            scheme, path = ("ws", "") if settings.protocol == "openpi" else ("http", "/act")
            guard = ", with a key" if api_key else ""
            print(f"Listening at {scheme}://{door.address}{path}{guard}. Ctrl-C stops.", flush=True)
            while accepting.is_alive():
                accepting.join(_REPORT_SECONDS)
                report(service.figures())
            raise CalibError("The system lets the server accept no more connections. Restart it.")
    return service.figures()


@contextmanager
def prepared(settings: ServeSettings) -> Iterator[Service]:
    """Loaded and warm. Whatever can fail without weights fails before they are read."""
    model = open_model(settings.model)
    processor = model.deployed_processor()
    expected = Layout(processor, settings).describe()
    _check_answer(processor, settings)
    _check_gripper(processor, settings)
    with ExitStack() as stack:
        recorder = None
        if settings.record:
            about = model.checkpoint.label, "openx" if has_open_x_gripper(processor) else None
            recorder = Recorder(user_path(settings.record), settings.idle_seconds, *about)
            stack.callback(recorder.close)
        runtime = resolve_runtime(settings.device, settings.dtype, 1)
        stand_in = model.policy(runtime, unpack=settings.unpack)
        policy = Policy(processor, stand_in.engine)

        from calib.policy.memory import running  # It imports torch, which no refusal waits for.

        explaining = partial(running, runtime, settings.unpack)
        service = Service(policy, settings, recorder, _robot(model), explaining)
        speed = f"{service.warm_up(stand_in):.0f} ms a request on {runtime.device}, {runtime.dtype}"
        print_table(("Input", "Form", "Under the first of these keys"), expected)
        rows = [("Policy:", model.checkpoint.label), ("Reply:", _reply(processor, settings))]
        rows += [("Speed:", speed), *([("Recording:", str(recorder.folder))] if recorder else [])]
        print()
        print_table(None, rows)
        yield service


@contextmanager
def listening(service: Service, door: Door) -> Iterator[Thread]:
    """On leaving, the requests in hand are answered before any connection is closed."""
    door.open()
    is_openpi = service.settings.protocol == "openpi"
    server = openpi_server(service, door) if is_openpi else OpenVlaServer(service, door)
    accepting = Thread(target=server.serve_forever, name="accepting", daemon=True)
    accepting.start()
    try:
        yield accepting
    finally:
        log.info("Stopping, once the requests in hand are answered.")
        service.stop(_PARTING_SECONDS)
        impatience = Timer(_PARTING_SECONDS, door.hang_up)  # A client may not say goodbye.
        impatience.start()
        server.shutdown()
        impatience.cancel()
        door.hang_up()


def _check_answer(processor: Processor, settings: ServeSettings) -> None:
    if processor.answer != "actions" and (settings.actions_per_chunk or settings.convention):
        raise CalibError(
            f"This policy answers with {processor.answer}. "
            "Leave out actions_per_chunk and convention, which are for actions."
        )
    if (settings.actions_per_chunk or 0) > processor.chunk:
        raise CalibError(
            f"actions_per_chunk={settings.actions_per_chunk}, but the policy predicts only "
            f"{processor.chunk} at a time. Lower it, or set it to null."
        )


def _check_gripper(processor: Processor, settings: ServeSettings) -> None:
    """OpenVLA's own clients expect a gripper from 0 to 1. openpi's pass on whatever they get."""
    unconverted = (
        f"If the robot takes the policy's values as they are, set convention={AS_TRAINED}."
    )
    if convention := settings.robots_convention:
        require_fitting_gripper(processor, convention, unconverted)
    is_unsettled = settings.protocol == "openpi" and settings.convention is None
    if is_unsettled and may_have_converted_gripper(processor):
        fix = "Name the robot's own values, as in convention=libero. "
        raise CalibError(
            "This policy's gripper runs from 0 to 1, and openpi's clients pass that on as it is, "
            "while a robot such as LIBERO's takes -1 to open and +1 to close. "
            + (fix if has_open_x_gripper(processor) else "")
            + unconverted
        )


def _robot(model: PolicyModel) -> str | None:
    chosen = getattr(model.options, model.robot_option) if model.robot_option else None
    return chosen or next(iter(model.robots), None)


def _reply(processor: Processor, settings: ServeSettings) -> str:
    if processor.answer != "actions":
        return processor.answer
    chunk, convention = settings.actions_per_chunk or processor.chunk, settings.robots_convention
    units = f"for a {convention.name} robot" if convention else "in the units of the training data"
    return f"actions [{chunk}, {processor.action_width}], {units}"

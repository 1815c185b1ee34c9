"""`calib serve`: checks the settings, loads the policy, and serves it until it is stopped."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from calib.base.errors import CalibError
from calib.base.exhaustion import explaining_a_full_memory
from calib.base.paths import user_path
from calib.base.runtime import using_threads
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
from calib.serve.listener import bound_socket, listening
from calib.serve.recorder import Recorder
from calib.serve.request_reader import RequestReader
from calib.serve.service import Service
from calib.serve.settings import AS_TRAINED, ServeSettings

_REPORT_SECONDS = 30


def serve(
    settings: ServeSettings, api_key: str | None, report: Callable[[Mapping[str, Any]], None]
) -> dict[str, Any]:
    """Serve until Ctrl-C or SIGTERM, and return the counts. `report` gets them meanwhile."""
    with (
        bound_socket(settings, api_key) as bound,
        prepared(settings) as service,
        listening(service, bound, api_key) as serving,
        suppress(KeyboardInterrupt),
    ):
        host, port, *_ = bound.getsockname()
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        url = f"ws://{address}" if settings.protocol == "openpi" else f"http://{address}/act"
        print(f"Listening at {url}{', with a key' if api_key else ''}. Ctrl-C stops.", flush=True)
        while serving.is_alive():
            time.sleep(_REPORT_SECONDS)
            report(service.figures())
        raise CalibError("The server has stopped with the error above. Start it again.")
    return service.figures()


@contextmanager
def prepared(settings: ServeSettings) -> Iterator[Service]:
    """Load the policy and warm it up. All that can fail without its weights is checked first."""
    model = open_model(settings.model)
    processor = model.deployed_processor()
    expected = RequestReader(processor, settings).describe()
    _check_answer(processor, settings)
    _check_gripper(processor, settings)
    with ExitStack() as stack:
        recorder = None
        if settings.record:
            about = model.checkpoint.label, "openx" if has_open_x_gripper(processor) else None
            recorder = Recorder(user_path(settings.record), settings.idle_seconds, *about)
            stack.callback(recorder.close)
        runtime = model.runtime(settings.device, settings.dtype, 1, settings.threads)
        explaining: Callable[[], AbstractContextManager[None]] = explaining_a_full_memory
        if not model.checkpoint.is_onnx:
            from calib.policy.memory import running  # That imports torch.

            stack.enter_context(using_threads(settings.threads))
            explaining = partial(running, runtime, settings.unpack)
        stand_in = model.policy(runtime, unpack=settings.unpack)
        policy = Policy(processor, stand_in.engine)
        service = Service(policy, settings, recorder, _statistics_name(model), explaining)
        speed = f"{service.warm_up(stand_in):.0f} ms a request on {runtime.device}, {runtime.dtype}"
        print_table(("Input", "Form", "Under the first of these keys"), expected)
        rows = [
            ("Policy:", model.checkpoint.label),
            ("Reply:", _describe_reply(processor, settings)),
        ]
        rows += [("Speed:", speed), *([("Recording:", str(recorder.folder))] if recorder else [])]
        print()
        print_table(None, rows)
        yield service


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


def _statistics_name(model: PolicyModel) -> str | None:
    chosen = getattr(model.options, model.robot_option) if model.robot_option else None
    return chosen or next(iter(model.robots), None)


def _describe_reply(processor: Processor, settings: ServeSettings) -> str:
    if processor.answer != "actions":
        return processor.answer
    chunk, convention = settings.actions_per_chunk or processor.chunk, settings.robots_convention
    units = f"for a {convention.name} robot" if convention else "in the units of the training data"
    return f"actions [{chunk}, {processor.action_width}], {units}"

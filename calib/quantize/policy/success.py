"""A compact policy against its original in a simulator, as `calib evaluate` would play them."""

import shlex
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from calib.base import registry
from calib.base.exhaustion import FullMemoryError
from calib.base.notices import log
from calib.base.runtime import Runtime
from calib.evaluate.closed_loop import ClosedLoop
from calib.evaluate.pipeline import evaluate, evaluation_runtime
from calib.evaluate.results import ClosedEvaluation, Progress
from calib.evaluate.settings import EvaluateSettings
from calib.policy.memory import require_memory
from calib.policy.recognition import open_model
from calib.quantize.policy.inputs import named_model
from calib.quantize.policy.plan import PolicyPlan
from calib.quantize.settings import QuantizeSettings


def ways_to_play(settings: QuantizeSettings) -> list[Runtime]:
    """The runtimes to try, from the most exact and quickest to the one that takes least memory.

    A simulator that does not fit the policy or cannot start, and an original that does not fit
    the device, are refused here, before any rounding.
    """
    assert settings.simulator
    simulator = registry.build("simulator", settings.simulator)
    config = named_model(settings)
    model = open_model(config)
    if model.robot_option and model.robots and not config.get(model.robot_option):
        # Any robot serves for these checks. The data chooses the real one later.
        model = open_model(config | {model.robot_option: model.robots[0]})
    keys = settings.model_dump(include={"device", "batch_size"})
    best = evaluation_runtime(EvaluateSettings(model=config, dtype=settings.report_dtype, **keys))
    runtimes = [best, replace(best, dtype="bfloat16")] if settings.dtype == "auto" else [best]
    require_memory(model.network(), runtimes[-1])
    loop = ClosedLoop(simulator, model, None, runtimes[-1])
    with closing(simulator.open(next(iter(loop.protocol["instructions"])))):
        sizes = [best.batch_size >> n for n in range(best.batch_size.bit_length())]
        return [replace(runtime, batch_size=size) for runtime in runtimes for size in sizes]


def measure_success(
    plan: PolicyPlan, command: str, runtimes: list[Runtime], folder: Path, report: Progress
) -> ClosedEvaluation:
    """Play in the first runtime that fits in memory. The evaluation's files go into `folder`."""
    for runtime in runtimes:
        asked = EvaluateSettings(
            model={"plugin": "auto", "checkpoint": str(plan.policy)},
            simulator=plan.settings.simulator,
            device=runtime.device,
            dtype=runtime.dtype,
            batch_size=runtime.batch_size,
            name=plan.name,
            output_dir=str(folder),
        )
        try:
            return evaluate(asked, command=command, report=report)
        except FullMemoryError:
            log.info("Playing %d at a time in %s does not fit.", runtime.batch_size, runtime.dtype)
    again = shlex.join(["calib", "evaluate", f"model.checkpoint={plan.policy}"])
    raise FullMemoryError(
        f"The policy is finished, but {runtimes[0].device} has too little memory to play it and "
        f"its original. Free some, or play it elsewhere: {again} simulator=…"
    )

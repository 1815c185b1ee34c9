"""What `calib quantize` publishes beside a compact policy: its targets, page and success."""

import shlex
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from calib.base import registry
from calib.base.errors import CalibError, shortlist
from calib.base.exhaustion import FullMemoryError
from calib.base.notices import log
from calib.base.runtime import Runtime
from calib.evaluate.closed_loop import ClosedLoop
from calib.evaluate.pipeline import evaluate, evaluation_runtime
from calib.evaluate.results import ClosedEvaluation, Progress
from calib.evaluate.settings import EvaluateSettings
from calib.files.code import fingerprint_code
from calib.files.outputs import Outputs
from calib.policy.memory import require_memory
from calib.policy.recognition import open_model
from calib.quantize.policy.inputs import named_model
from calib.quantize.policy.plan import PolicyPlan
from calib.quantize.policy.report import policy_report
from calib.quantize.result import Result
from calib.quantize.route import Route
from calib.quantize.settings import QuantizeSettings
from calib.report.page import render_page


def how_to_run(policy: Path) -> dict[str, str]:
    return {
        "load": f"policy = calib.load_policy({str(policy)!r})",
        "run": shlex.join(["calib", "serve", f"model.checkpoint={policy}"]),
    }


def is_up_to_date(plan: PolicyPlan, outputs: Outputs, name: str) -> bool:
    if outputs.overwrite or not outputs.is_current(name):
        return False
    return bool(outputs.recorded(name).about["code"] == fingerprint_code(type(plan.targets[name])))


def write_target(plan: PolicyPlan, outputs: Outputs, name: str) -> None:
    target = plan.targets[name]
    if not is_up_to_date(plan, outputs, name):
        with outputs.drafting(name) as draft:
            (staged := draft.folder / name).mkdir()
            compact = open_model({"plugin": "auto", "checkpoint": str(plan.policy)})
            notes = target.write(compact, plan.model, staged)
            outputs.require_unchanged(name)
            _require_no_rivals(outputs, name, staged)
            outputs.publish(staged, about={"code": fingerprint_code(type(target)), "notes": notes})


def notes_of(outputs: Outputs, name: str) -> list[str]:
    """What a target said of how to run its folder."""
    folder = shlex.quote(str(outputs.folder / name))
    return [note.replace("{folder}", folder) for note in outputs.recorded(name).about["notes"]]


def _require_no_rivals(outputs: Outputs, name: str, staged: Path) -> None:
    """The user's files stay, and a runtime might read its weights or settings from one of them."""
    own = {path.name for path in staged.iterdir() if path.is_file()}
    kinds = {Path(file).suffix for file in own}
    staying = (file for file in map(Path, outputs.foreign(name)) if file.parent == Path(name))
    if rivals := sorted(f.name for f in staying if f.suffix in kinds and f.name not in own):
        raise CalibError(
            f"{outputs.folder / name} holds {shortlist(rivals, 3)}, which calib did not write and "
            "which could be loaded in place of its files. Move it away, and run this again."
        )


def write_reports(
    plan: PolicyPlan, route: Route, result: Result, playing: list[Runtime], progress: Progress
) -> None:
    """`playing` lists the runtimes to try for measuring success. It is empty with no simulator."""
    assert result.quality is not None
    quality, outputs, films = result.quality, route.outputs, route.file("evaluation.html")
    evaluation_files = (films.name, route.file("evaluation.json").name)

    def write() -> None:
        route.write_figures(quality)
        page = render_page(policy_report(result))
        result.files["report"] = outputs.write(route.page.name, page)

    if playing:
        write()  # Playing takes long, and may be interrupted.
        with outputs.drafting("evaluation") as draft:
            evaluation = measure_success(plan, quality["command"], playing, draft.folder, progress)
            for name in evaluation_files:
                outputs.write(name, (draft.folder / name).read_text("utf-8"))
        quality.update(success_rate=evaluation.success_rate, success=evaluation.document())
        quality["warnings"] = list(dict.fromkeys([*quality["warnings"], *evaluation.warnings]))
    for name in () if quality["success"] else evaluation_files:
        outputs.remove(name)
    if quality["success"] and films.is_file():
        result.files["episodes"] = films
    write()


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
            model={"plugin": "auto", "checkpoint": str(plan.folder / plan.deployed)},
            simulator=plan.settings.simulator,
            device=runtime.device,
            dtype=runtime.dtype,
            batch_size=runtime.batch_size,
            threads=plan.runtime.threads,
            name=plan.name,
            output_dir=str(folder),
        )
        try:
            return evaluate(asked, command=command, report=report)
        except FullMemoryError:
            log.info("Playing %d at a time in %s does not fit.", runtime.batch_size, runtime.dtype)
    again = shlex.join(["calib", "evaluate", f"model.checkpoint={plan.folder / plan.deployed}"])
    raise FullMemoryError(
        f"The policy is finished, but {runtimes[0].device} has too little memory to play it and "
        f"its original. Free some, or play it elsewhere: {again} simulator=…"
    )

"""What `calib quantize` publishes beside a compact policy: its targets, page and success."""

import shlex
from pathlib import Path

from calib.base.errors import CalibError, shortlist
from calib.base.runtime import Runtime
from calib.evaluate.results import Progress
from calib.files.code import fingerprint_code
from calib.files.outputs import Outputs
from calib.policy.recognition import open_model
from calib.quantize.policy.plan import PolicyPlan
from calib.quantize.policy.report import policy_report
from calib.quantize.policy.success import measure_success
from calib.quantize.result import Result
from calib.quantize.route import Route
from calib.report.page import render_page


def how_to_run(policy: Path) -> dict[str, str]:
    return {
        "load": f"policy = calib.load_policy({str(policy)!r})",
        "run": shlex.join(["calib", "serve", f"model.checkpoint={policy}"]),
    }


def write_target(plan: PolicyPlan, outputs: Outputs, name: str) -> list[str]:
    """Write a target's folder unless it is up to date, and return the notes on how to run it."""
    target = plan.targets[name]
    code = fingerprint_code(type(target))
    is_current = outputs.is_current(name) and outputs.recorded(name).about["code"] == code
    if outputs.overwrite or not is_current:
        with outputs.drafting(name) as draft:
            (staged := draft.folder / name).mkdir()
            compact = open_model({"plugin": "auto", "checkpoint": str(plan.policy)})
            notes = target.write(compact, plan.model, staged)
            outputs.require_unchanged(name)
            _require_no_rivals(outputs, name, staged)
            outputs.publish(staged, about={"code": code, "notes": notes})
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

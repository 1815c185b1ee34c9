"""What `calib quantize` adds to a compact policy: its targets, its page and its success."""

import json
import shlex
from functools import partial
from pathlib import Path

from calib.base.errors import CalibError, shortlist
from calib.base.runtime import Runtime
from calib.evaluate.results import Progress
from calib.files.code import fingerprint_code
from calib.policy.recognition import open_model
from calib.quantize.drafts import drafting
from calib.quantize.outputs import Outputs
from calib.quantize.policy.plan import Plan
from calib.quantize.policy.report import policy_report
from calib.quantize.policy.success import measure_success
from calib.quantize.result import Result
from calib.report.page import render_page


def how_to_run(policy: Path) -> dict[str, str]:
    return {
        "load": f"policy = calib.load_policy({str(policy)!r})",
        "run": shlex.join(["calib", "serve", f"model.checkpoint={policy}"]),
    }


def write_target(plan: Plan, outputs: Outputs, name: str) -> list[str]:
    """Gives the notes on how to run it. One that is up to date is not written again."""
    target, folder = plan.targets[name], plan.folder / name
    about: dict[str, object] = {"code": fingerprint_code(type(target))}
    is_current = outputs.is_current(name) and outputs.about(name)["code"] == about["code"]
    if plan.settings.overwrite or not is_current:
        with drafting(folder, place=partial(outputs.place, name=name, about=about)) as draft:
            draft.mkdir()
            compact = open_model({"plugin": "auto", "checkpoint": str(plan.policy)})
            about["notes"] = target.write(compact, plan.model, draft)
            outputs.require_unchanged(name)
            _require_no_rivals(outputs, name, draft)
    notes = outputs.about(name)["notes"]
    return [note.replace("{folder}", shlex.quote(str(folder))) for note in notes]


def _require_no_rivals(outputs: Outputs, name: str, draft: Path) -> None:
    """The user's files stay, and a runtime might read its weights or settings from one of them."""
    own = {path.name for path in draft.iterdir() if path.is_file()}
    kinds = {Path(file).suffix for file in own}
    staying = (file for file in map(Path, outputs.foreign(name)) if file.parent == Path(name))
    if rivals := sorted(f.name for f in staying if f.suffix in kinds and f.name not in own):
        raise CalibError(
            f"{outputs.folder / name} holds {shortlist(rivals, 3)}, which calib did not write and "
            "which could be loaded in place of its files. Move it away, and run this again."
        )


def write_figures(result: Result, outputs: Outputs) -> None:
    outputs.write(result.files["figures"].name, json.dumps(result.quality, indent=2))


def write_reports(
    plan: Plan, result: Result, outputs: Outputs, playing: list[Runtime], progress: Progress
) -> None:
    """`playing` are the runtimes in which success may be measured, if it is to be."""
    assert result.quality is not None
    quality, films = result.quality, plan.file("evaluation.html")
    evaluation_files = (films.name, plan.file("evaluation.json").name)
    if playing:
        _write(plan, result, outputs)  # Playing takes long, and may be interrupted.
        with drafting(plan.file("evaluation"), place=lambda draft: None) as draft:
            evaluation = measure_success(plan, quality["command"], playing, draft, progress)
            for name in evaluation_files:
                outputs.write(name, (draft / name).read_text("utf-8"))
        quality |= {"success_rate": evaluation.success_rate, "success": evaluation.document()}
        quality["warnings"] = list(dict.fromkeys([*quality["warnings"], *evaluation.warnings]))
    for name in () if quality["success"] else evaluation_files:
        outputs.remove(name)
    if quality["success"] and films.is_file():
        result.files["episodes"] = films
    _write(plan, result, outputs)


def _write(plan: Plan, result: Result, outputs: Outputs) -> None:
    write_figures(result, outputs)
    page = render_page(policy_report(result))
    result.files["report"] = outputs.write(plan.file("quality.html").name, page)

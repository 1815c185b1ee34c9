"""What is refused once the output folder is locked: names that are taken, and a lack of room."""

from contextlib import suppress
from pathlib import Path

from calib.base.errors import CalibError
from calib.files.compact import MANIFEST, Manifest, read_manifest, verify_compact
from calib.files.space import require_space
from calib.quantize.drafts import unfinished
from calib.quantize.outputs import Outputs, taken
from calib.quantize.policy.plan import POLICY, Plan
from calib.quantize.policy.recipe import Recipe
from calib.quantize.policy.sensitivity import sensitivity_bytes


def check_place(plan: Plan, outputs: Outputs) -> bool:
    """Whether the policy is there already. Anything else in its place is an error."""
    manifest, may_replace = _manifest(plan), plan.settings.overwrite
    if manifest is None:
        outputs.require_free(POLICY)
    elif manifest.provenance.get("recipe") != plan.hash and not may_replace:
        raise taken(plan.policy)
    for name in plan.targets:
        outputs.require_unchanged(name)
    reports = ["quality.json", "quality.html"]
    reports += ["evaluation.json", "evaluation.html"] if plan.settings.simulator else []
    reports += [] if plan.is_given(plan.file("recipe.json")) else ["recipe.json"]
    outputs.require_free(*(plan.file(report).name for report in reports))
    with suppress(CalibError, OSError):
        return not may_replace and bool(verify_compact(plan.policy))
    return False


def files_of_policy(plan: Plan, outputs: Outputs) -> set[str]:
    """Those of the policy that is there now. It does not load once changed, so they can go."""
    manifest = _manifest(plan)
    listed = [*manifest.files, MANIFEST] if manifest else []
    return outputs.listed(POLICY) | {f"{POLICY}/{name}" for name in listed}


def require_room(plan: Plan) -> None:
    """For a policy that is still to be made, less what an earlier run left of it.

    The activations are gone before the report and the targets take their room.
    """
    has_yardstick = plan.method != "plain" and plan.sources.holdout is not None
    afterwards = plan.size * max(has_yardstick, len(plan.targets))
    in_folder = plan.size + max(_activation_bytes(plan), afterwards)
    needs = [(plan.folder, max(0, in_folder - bytes_in(unfinished(plan.policy))))]
    if plan.method == "action" or not isinstance(plan.asked, Recipe):
        shapes = map(plan.choices.tensors.shape, plan.choices.matrices)
        gradients = sensitivity_bytes(shapes, plan.calibration)
        needs.append((plan.cache, max(0, gradients - bytes_in(plan.gradients))))
    require_space(needs, "Quantizing", "Choose another output_dir or cache_dir.")


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _activation_bytes(plan: Plan) -> int:
    """Each token's float32 state between two blocks. `action` keeps the original's too, and the
    inputs of one block's matrices, of which the widest is counted."""
    if plan.method == "plain":
        return 0
    tensors, width = plan.choices.tensors, plan.model.width
    if plan.method == "action":
        inner = [
            tensors.shape(n)[1] for n in plan.choices.matrices if tensors.part(n) == "language"
        ]
        width = 2 * width + max(inner, default=0)
    return 4 * width * sum(row["seq_len"] for row in plan.calibration.rows)


def _manifest(plan: Plan) -> Manifest | None:
    with suppress(CalibError, OSError):
        return read_manifest(plan.policy / MANIFEST)
    return None

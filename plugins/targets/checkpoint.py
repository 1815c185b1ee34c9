"""The original's folder with the compact policy's values in it, for upstream's own scripts."""

import json
from pathlib import Path

from calib.base.errors import CalibError, shortlist
from calib.plugins.targets.weights import Weights
from calib.policy.model import PolicyModel
from calib.policy.upstream import is_lerobot, placeless, write_checkpoint
from calib.policy.weights import check_weights
from calib.quantize.target import Target

_ABOUT = "quantization.json"
_OFT_FLAGS = {
    "FiLM": " --use_film True",
    "diffusion": " --use_diffusion True --use_l1_regression False",
}
"""OFT takes its variant from flags. Without the one for FiLM, it runs the shards' stale towers."""


class UpstreamCheckpoint(Target):
    takes_own_types = True

    def check(self, model: PolicyModel) -> None:
        check_weights(network := model.network())
        if lost := placeless(model.tensors, dict(network.named_parameters())):
            raise CalibError(
                f"{model.checkpoint.label} does not store {shortlist(lost, 3)} as the policy "
                "reads them, so upstream would not load their rounded values. Leave out "
                "target=checkpoint."
            )

    def write(self, compact: PolicyModel, original: PolicyModel, folder: Path) -> list[str]:
        weights = Weights(compact, original)
        types = {name: one.type for name, one in weights.manifest.tensors.items() if one.type}
        rounded = {name: weights.stored(name) for name in types}
        write_checkpoint(original.tensors, rounded, folder, compact.checkpoint.has)
        about = {"provenance": weights.manifest.provenance, "types": types}
        (folder / _ABOUT).write_text(json.dumps(about, indent=1), "ascii")
        lines = [_command(original), "Its weights are expanded: it saves no memory and no time."]
        if getattr(original.options, "prompt_style", None) == "lerobot_0_4":
            lines.append("Run it with LeRobot 0.4, whose inputs it was trained and calibrated on.")
        return lines


def _command(model: PolicyModel) -> str:
    if model.variant == "openpi":
        script = "uv run scripts/serve_policy.py policy:checkpoint"
        return f"{script} --policy.config=CONFIG --policy.dir={{folder}}"
    if is_lerobot(model.checkpoint):
        return "lerobot-eval --policy.path={folder} --env.type=ENV"
    if model.checkpoint.type == "openvla":
        script = "python experiments/robot/libero/run_libero_eval.py"
        flags = "".join(own for kind, own in _OFT_FLAGS.items() if kind in (model.variant or ""))
        return f"{script} --pretrained_checkpoint {{folder}} --task_suite_name SUITE{flags}"
    return "Give {folder} to upstream's code, in place of the original."

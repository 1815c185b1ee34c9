"""A small case for each family: a tiny checkpoint, and one observation. Nothing here uses calib."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from tests.support import checkpoints, groot, policies
from tests.support.running import edit_json
from tests.upstream.seeded import numbers, picture, seeded

EXPECTED = Path(__file__).with_name("expected")
TASK = "Put the red-hot pan in the sink"
_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role + '\n' }}"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif part.type == 'state' %}<|state_start|><|state_pad|><|state_end|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}{{ noise_prompt }}"
)


@dataclass(frozen=True)
class Case:
    build: Callable
    sizes: dict
    """The height and the width of each camera's picture."""
    noise_shape: tuple | None = None
    state_width: int | None = 8
    frames: int | None = None
    """How many pictures each camera gives, if the model takes a history."""
    options: dict = field(default_factory=dict)
    """What calib must be told, since no file records it."""

    def checkpoint(self, path):
        return seeded(self.build(path))

    @property
    def images(self):
        def seen(camera, size):
            frames = [picture(f"{camera} {n}", *size) for n in range(self.frames or 1)]
            return frames if self.frames else frames[0]

        return {camera: seen(camera, size) for camera, size in self.sizes.items()}

    @property
    def state(self):
        return numbers("state", self.state_width) * 2 if self.state_width else None

    @property
    def noise(self):
        return numbers("noise", *self.noise_shape) * 2 if self.noise_shape else None


def write_expected(name, actions):
    rows = ",\n".join(f"  {json.dumps(row)}" for row in actions.astype(float).round(6).tolist())
    (EXPECTED / f"{name}.json").write_text(f"[\n{rows}\n]\n")


def read_expected(name):
    return json.loads((EXPECTED / f"{name}.json").read_text())


def _with_template(path, folder="", opening=""):
    (path / folder / "chat_template.jinja").write_text(opening + _TEMPLATE)
    return path


def _pi0(path, **config):
    policies.pi0(path, **config)
    checkpoints.tokenizer(path, ["<pad>", "<bos>"], "<bos> $A")  # PaliGemma's adds BOS itself.
    return path


def _relative_pi0(path):
    _pi0(path, use_relative_actions=True, num_inference_steps=3)
    policies.set_step(path, "relative_actions_processor", enabled=True)
    return path


def _relative_groot(path):
    groot.native(path, depth=4, num_inference_timesteps=4)
    robot = groot.robot(rules=[groot.RELATIVE, groot.ABSOLUTE])
    policies.write(path, {"embodiment_id.json": {"new_embodiment": 10}})
    return _with_template(groot.describe(path, {"new_embodiment": robot}), "backbone")


def _eo1(path):
    return _with_template(policies.eo1(path), opening="<|im_start|>system\nAct.<|im_end|>\n")


def _eo1_for_lerobot(path):
    policies.eo1_for_lerobot(path)
    edit_json(path / "config.json", image_min_pixels=4 * 28**2, image_max_pixels=16 * 28**2)
    return _with_template(path, "backbone")


_WIDE_AND_TALL = {"image": (48, 64), "wrist_image": (90, 60)}
_AS_OPENVLA_TAKES = {"image": (224, 224), "wrist_image": (224, 224)}
CASES = {
    "smolvla": Case(lambda path: policies.smolvla(path, num_steps=3), _WIDE_AND_TALL, (4, 32)),
    "pi0": Case(_relative_pi0, _WIDE_AND_TALL, (4, 32)),
    "pi05": Case(lambda path: _pi0(path, type="pi05"), _WIDE_AND_TALL, (4, 32)),
    "groot": Case(_relative_groot, {"image": (96, 128), "wrist_image": (96, 128)}, (6, 20)),
    "eo1": Case(_eo1, _WIDE_AND_TALL, (4, 32)),
    "eo1_for_lerobot": Case(_eo1_for_lerobot, _WIDE_AND_TALL, (4, 32)),
    "openvla": Case(
        checkpoints.plain_openvla,
        {"image": (224, 224)},
        state_width=None,
        options={"center_crop": True},
    ),
    "openvla_oft": Case(checkpoints.openvla, _AS_OPENVLA_TAKES),
    "openvla_oft_film": Case(
        lambda path: checkpoints.add_film(checkpoints.openvla(path)),
        {"image": (256, 256), "wrist_image": (120, 160)},
    ),
    "openvla_oft_diffusion": Case(
        lambda path: checkpoints.add_diffusion(checkpoints.openvla(path)),
        _AS_OPENVLA_TAKES,
        (8, 7),
        options={"num_steps": 3},
    ),
    "rynnvalue": Case(
        lambda path: _with_template(policies.rynnvalue(path)),
        {"image": (64, 96)},
        state_width=None,
        frames=3,
    ),
}

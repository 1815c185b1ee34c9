"""What the rows are made from: the checkpoint, its frames, its exports and the last release."""

import json
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cached_property
from pathlib import Path
from typing import Any

import calib
from benchmarks.peers.worker import ROOT
from calib.files.checkpoint import Checkpoint
from calib.files.fingerprints import fingerprint
from calib.sets.calibration_set import CalibrationSet

RELEASE = "11c32f5"


def made(folder: Path, make: Callable[[Path], object]) -> Path:
    """`make` fills an empty folder, unless an earlier run has finished doing so."""
    if not (done := folder / ".done").exists():
        print(f"Making {folder}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        with redirect_stdout(sys.stderr):  # Only the table goes to the standard output.
            make(folder)
        done.touch()
    return folder


class Materials:
    """Each is made when a row first asks for it.

    The number of steps is chosen on loading, so that one set of quantized peers serves for all.
    """

    def __init__(
        self,
        checkpoint: Path,
        dataset: Path,
        output: Path,
        cameras: int | None,
        steps: int | None,
        frames: tuple[int, int],
    ) -> None:
        """`frames` are the sizes of the calibration set and of the holdout."""
        self.steps, self._output = steps, output
        weights = Checkpoint(str(checkpoint)).describe()["fingerprint"]
        self.folder = (
            output / f"{checkpoint.name}-{fingerprint(weights, str(dataset), cameras)[:8]}"
        )
        self.checkpoint, self._dataset = checkpoint, {"path": dataset}
        if cameras:
            self._repeat_camera(cameras)
        self.calibration, self.holdout = map(self._frames, ("calibration", "holdout"), frames)

    @cached_property
    def release(self) -> Path:
        def unpack(folder: Path) -> None:
            source = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
            subprocess.run(["tar", "x"], input=source, cwd=folder, check=True)

        return made(self._output / RELEASE, unpack)

    @cached_property
    def graphs(self) -> Path:
        return self._exported("f32", "onnx", "F32")

    @cached_property
    def gguf(self) -> Path:
        """vla.cpp reads the number of steps from its file."""
        name = f"bf16-{self.steps}-steps" if self.steps else "bf16"
        (file,) = self._exported(name, "vla_cpp", "BF16", num_steps=self.steps).glob("*.gguf")
        return file

    def _frames(self, part: str, count: int) -> CalibrationSet:
        """Those that `calib quantize` takes for its calibration or for its holdout."""

        def collect(folder: Path) -> None:
            calib.collect(
                *("model=auto", "dataset=auto", "sampler=stratified", "format=safetensors"),
                *("content=observations", "wandb.mode=disabled"),
                model={"checkpoint": self.checkpoint},
                dataset=self._dataset,
                sampler={"part": part, "frames": count},
                output_dir=folder,
            )

        return calib.load(made(self.folder / f"{part}-{count}", collect))

    def _exported(self, name: str, target: str, kind: str, **options: Any) -> Path:
        def export(folder: Path) -> None:
            calib.quantize_policy(
                *(f"target={target}", f"type={kind}", f"table={kind}", "method=plain"),
                *("sampler.frames=4", "holdout_frames=0", "wandb.mode=disabled"),
                model={"checkpoint": self.checkpoint, **options},
                dataset=self._dataset,
                output_dir=folder,
            )

        return made(self.folder / name, export) / target

    def _repeat_camera(self, count: int) -> None:
        """Go on with a LeRobot checkpoint that has the first camera so many times, and no other."""
        original = self.checkpoint
        config = json.loads((original / "config.json").read_text())
        features = config["input_features"]
        first, *_ = cameras = [name for name, one in features.items() if one["type"] == "VISUAL"]
        names = [first, *(f"{first}_{number}" for number in range(2, count + 1))]
        others = {name: one for name, one in features.items() if name not in cameras}
        config["input_features"] = dict.fromkeys(names, features[first]) | others

        def link(folder: Path) -> None:
            (folder / "config.json").write_text(json.dumps(config, indent=2))
            for path in original.iterdir():
                if path.name != "config.json":
                    (folder / path.name).symlink_to(path)

        self.checkpoint = made(self.folder / "checkpoint", link)
        self._dataset["cameras"] = dict.fromkeys(names, first)

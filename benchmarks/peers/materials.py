"""What the rows are made from: the checkpoint, its frames, its exports and the last release."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import calib
from benchmarks.keeping import DONE, RELEASE, made, source_at
from calib.files.checkpoint import Checkpoint
from calib.files.documents import read_json
from calib.files.fingerprints import fingerprint, fingerprint_files
from calib.sets.calibration_set import CalibrationSet


class Materials:
    """The exports and the release are made when a row first asks for them."""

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
        data = fingerprint_files(sorted(path for path in dataset.rglob("*") if path.is_file()))
        self.folder = output / f"{checkpoint.name}-{fingerprint(weights, data, cameras)[:8]}"
        self.checkpoint, self._dataset = checkpoint, {"path": dataset}
        if cameras:
            self._repeat_camera(cameras)
        self.acting = self._changed(f"{steps}-steps", num_steps=steps) if steps else self.checkpoint
        """The checkpoint with the steps that were asked for. Graphs take any number, so they are
        made from `checkpoint`, and serve for all."""
        self.calibration, self.holdout = map(self._frames, ("calibration", "holdout"), frames)

    @cached_property
    def release(self) -> Path:
        return source_at(RELEASE, self._output)

    @cached_property
    def graphs(self) -> Path:
        return self._exported("f32", self.checkpoint, "onnx", "F32")

    @cached_property
    def gguf(self) -> Path:
        """vla.cpp reads the number of steps from its file."""
        name = f"bf16-{self.steps}-steps" if self.steps else "bf16"
        (file,) = self._exported(name, self.acting, "vla_cpp", "BF16").glob("*.gguf")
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

    def _exported(self, name: str, checkpoint: Path, target: str, kind: str) -> Path:
        def export(folder: Path) -> None:
            calib.quantize_policy(
                *(f"target={target}", f"type={kind}", f"table={kind}", "method=plain"),
                *("sampler.frames=4", "holdout_frames=0", "wandb.mode=disabled"),
                model={"checkpoint": checkpoint},
                dataset=self._dataset,
                output_dir=folder,
            )

        return made(self.folder / name, export) / target

    def _repeat_camera(self, count: int) -> None:
        """Go on with a LeRobot checkpoint that has the first camera so many times, and no other."""
        features = read_json(self.checkpoint / "config.json")["input_features"]
        first, *_ = cameras = [name for name, one in features.items() if one["type"] == "VISUAL"]
        names = [first, *(f"{first}_{number}" for number in range(2, count + 1))]
        others = {name: one for name, one in features.items() if name not in cameras}
        features = dict.fromkeys(names, features[first]) | others
        self.checkpoint = self._changed("checkpoint", input_features=features)
        self._dataset["cameras"] = dict.fromkeys(names, first)

    def _changed(self, name: str, **changes: Any) -> Path:
        """The checkpoint with another config.json, which is the one way that every row obeys."""

        def link(folder: Path) -> None:
            config = read_json(self.checkpoint / "config.json") | changes
            (folder / "config.json").write_text(json.dumps(config, indent=2))
            for path in self.checkpoint.iterdir():
                if path.name not in ("config.json", DONE):
                    (folder / path.name).symlink_to(path)

        return made(self.folder / name, link)

"""What calibration on robot frames wins, with SmolVLM's real weights at Q4_0.

python -m benchmarks.quality BRIDGE_RLDS_FOLDER ENGLISH_TEXT_FILE
"""

import argparse
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import calib
from benchmarks import keeping
from calib.base import registry
from calib.base.runtime import resolve_runtime
from calib.contracts.sample import Sample
from calib.quantize.language.calibration import compensate, write_imatrix
from calib.quantize.language.export import export_gguf
from calib.quantize.language.gguf_file import GgufFile, open_gguf
from calib.quantize.language.llama_cpp import LlamaQuantize
from calib.quantize.language.quality import measure

WORK = keeping.WORK / "quality"
HOLDOUT = ["sampler.part=holdout", "sampler.episodes=-1", "sampler.frames_per_episode=6"]


def samplers(frames: int) -> dict[str, list[str]]:
    """Settings that ask each sampler for this many frames from episodes of 10 steps."""

    def spread(episodes: int) -> list[str]:
        return [f"sampler.episodes={episodes}", f"sampler.frames_per_episode={frames // episodes}"]

    return {
        "stratified": spread(min(frames, 16)),
        "uniform": [f"sampler.frames={frames}"],
        "keyframe": [f"sampler.episodes={min(frames, 20)}"],
        "window": [*spread(max(1, frames // 8)), "sampler.length=3"],
    }


class Bench:
    """Embeds every frame once. Each row then takes the frames that its sampler plans."""

    def __init__(self, dataset: Path, llama_cpp: str | None) -> None:
        self.job = ["dataset=bridge_orig", f"dataset.path={dataset}", "wandb.mode=disabled"]
        every = calib.collect(*self.job, "sampler.episodes=-1", "format=safetensors")
        self.model = registry.build(
            "model", {"plugin": "smolvlm", **every.provenance["model"]["options"]}
        ).language_model()
        self.prompts, self.answered = every, self.model.answered(every)
        self.rows = every.frames.to_pylist()
        self.holdout = self.plan(*HOLDOUT)
        self.program = LlamaQuantize(llama_cpp)
        WORK.mkdir(parents=True, exist_ok=True)
        export_gguf(self.model, WORK / "source.gguf")
        self.source = open_gguf(WORK / "source.gguf")

    def plan(self, *overrides: str) -> list[int]:
        planned = calib.collect(*self.job, "targets_only=true", *overrides).frames.to_pylist()
        positions = {(row["episode"], row["step"]): index for index, row in enumerate(self.rows)}
        return [positions[row["episode"], row["step"]] for row in planned]

    def with_tasks(self, frames: Sequence[int], tasks: Sequence[str]) -> list[int]:
        return [frame for frame in frames if self.rows[frame]["task"] in tasks]

    def stock(self, imatrix: Path | None) -> GgufFile:
        self.program.quantize(self.source, imatrix, "Q4_0", WORK / "stock.gguf")
        return open_gguf(WORK / "stock.gguf")

    def from_text(self, text: Path) -> GgufFile:
        arguments = ["-m", self.source.path, "-f", text, "-o", WORK / "text.gguf"]
        command = [self.program.program.with_name("llama-imatrix"), *arguments]
        subprocess.run([*command, "-c", "512", "--chunks", "24"], check=True, capture_output=True)
        return self.stock(WORK / "text.gguf")

    def from_frames(self, frames: Sequence[int]) -> GgufFile:
        write_imatrix(self.model, [self.prompts[i] for i in frames], "bench", WORK / "robot.gguf")
        return self.stock(WORK / "robot.gguf")

    def compensated(
        self, frames: Sequence[int], feed: Literal["quantized", "original"] = "quantized"
    ) -> GgufFile:
        stock, path = self.from_frames(frames), WORK / "compensated.gguf"
        dtype = resolve_runtime(self.model.device, "auto", "auto").dtype
        compensate(self.model, self._samples(frames), stock, path, feed, dtype=dtype)
        return stock.at(path)

    def report(self, title: str, file: GgufFile, holdout: Sequence[int] | None = None) -> None:
        holdout = holdout or self.holdout
        tasks = [self.rows[frame]["task"] for frame in holdout]
        found = measure(self.model, file.applied_to(self.model), self._samples(holdout), tasks)
        figures = f"{found.kl:.4f} | {found.hidden_error:.3f} | {found.signal_error:.2f}"
        print(f"| {title} | {file.bits_per_weight(file.tensors):.3f} | {figures} |", flush=True)

    def _samples(self, frames: Sequence[int]) -> list[Sample]:
        return [self.answered[frame] for frame in frames]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--llama-cpp")
    arguments = parser.parse_args()
    bench = Bench(arguments.dataset, arguments.llama_cpp)
    tasks = sorted({row["task"] for row in bench.rows})
    seen, unseen = (bench.with_tasks(bench.holdout, half) for half in (tasks[::2], tasks[1::2]))
    part = "sampler.part=calibration"
    usual = bench.plan(part, *samplers(32)["stratified"])

    print("| Calibration | Bits per weight | KL | Hidden | Signal |")
    bench.report("none", bench.stock(None))
    text = bench.from_text(arguments.text)
    bench.report("text, llama-imatrix", text)
    bench.report("text, llama-imatrix, on the unseen instructions", text, unseen)
    bench.report("32 frames, imatrix", bench.from_frames(usual))
    bench.report("32 frames, compensated, feed=original", bench.compensated(usual, "original"))
    half = bench.with_tasks(
        bench.plan(part, "sampler.episodes=16", "sampler.frames_per_episode=4"), tasks[::2]
    )
    file = bench.compensated(half)
    bench.report(f"{len(half)} frames of half the instructions, on those", file, seen)
    bench.report("the same, on the unseen instructions", file, unseen)
    for count in (32, 8, 1, 128):
        for name, options in samplers(count).items():
            frames = bench.plan(f"sampler={name}", part, *options)
            frames = frames[:: max(1, len(frames) // count)][:count]
            bench.report(f"{name}, {len(frames)} frames, compensated", bench.compensated(frames))


if __name__ == "__main__":
    main()

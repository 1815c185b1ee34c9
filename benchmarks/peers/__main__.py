"""The command line, and the order of the work."""

import argparse
import sys
from pathlib import Path

from benchmarks import peers
from benchmarks.peers.materials import Materials
from benchmarks.peers.measuring import Figures, judge, metaworld, take_turns
from benchmarks.peers.picture import draw
from benchmarks.peers.rows import ROWS, YARDSTICK, Row, onnx_policy
from benchmarks.peers.table import table
from benchmarks.peers.worker import Call, NotRunError
from calib.base.errors import CalibError


def main(asked: argparse.Namespace) -> None:
    frames = asked.calibration_frames, asked.holdout_frames
    materials = Materials(
        asked.checkpoint, asked.dataset, asked.output, asked.cameras, asked.steps, frames
    )
    if asked.cameras:
        print(f"For --onnx, quantize set={materials.calibration.path}", file=sys.stderr)
    protocol = metaworld(materials, asked.episodes, asked.first_seed) if asked.episodes else None
    calls: dict[str, Call] = {}
    figures: dict[str, Figures] = {}
    not_run: dict[str, str] = {}
    for name, row in _chosen_rows(asked).items():
        try:
            call = row.prepare(materials)
            figures[name] = judge(row.label, call, materials, figures.get(YARDSTICK), protocol)
            calls[name] = call
        except (NotRunError, CalibError) as error:
            if name == YARDSTICK:
                raise
            not_run[row.label] = str(error)
    for threads in asked.threads:
        for name, answers in take_turns(calls, materials.holdout, threads, asked.rounds).items():
            figures[name].seconds[threads] = [answer.seconds for answer in answers]
            figures[name].peak_bytes = max(figures[name].peak_bytes, answers[-1].peak_bytes)
    print(table(list(figures.values()), not_run))
    if protocol:
        todays = [row for name, row in figures.items() if name != "release"]
        draw(todays, asked.threads[0], path := materials.folder / "peers.png")
        print(f"The picture is {path}", file=sys.stderr)


def _chosen_rows(asked: argparse.Namespace) -> dict[str, Row]:
    ours = {f"onnx:{label}": onnx_policy(label, _path(folder)) for label, folder in asked.onnx}
    return {name: ROWS[name] for name in (YARDSTICK, *asked.rows)} | ours


def _path(text: str) -> Path:
    return Path(text).expanduser().resolve()


def _positive(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.peers",
        description=peers.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )

    def add(name: str, meaning: str, **settings: object) -> None:
        usual = " (default: %(default)s)" if "default" in settings else ""
        parser.add_argument(name, help=meaning + usual, **settings)

    add("--checkpoint", "a SmolVLA's folder", type=_path, default="outputs/toy")
    add("--dataset", "for the frames", type=_path, default="examples/policy/dataset")
    add("--output", "for all that is kept", type=_path, default="outputs/benchmarks/peers")
    add(
        "--onnx",
        "add a row for an ONNX policy that calib made of the checkpoint; may be repeated",
        nargs=2,
        action="append",
        metavar=("LABEL", "FOLDER"),
    )
    add(
        "--rows",
        f"only these, besides {YARDSTICK} and those of --onnx: {', '.join(list(ROWS)[1:])}",
        nargs="*",
        choices=ROWS,
        metavar="ROW",
    )
    add("--steps", "of the flow, in place of the checkpoint's own", type=_positive)
    add("--cameras", "give the policy its first camera so many times, for timing", type=_positive)
    add("--threads", "the picture shows the first", type=_positive, nargs="+", default=[1, 2])
    add("--rounds", "timed calls of each row", type=_positive, default=30)
    add("--episodes", "of each Meta-World task; 0 leaves out success", type=int, default=10)
    add("--first-seed", "of each task's episodes", type=int, default=0)
    add("--calibration-frames", "for the static quantizers", type=_positive, default=64)
    add("--holdout-frames", "for the error", type=_positive, default=64)
    parser.set_defaults(onnx=[], rows=list(ROWS))
    return parser


if __name__ == "__main__":
    try:
        main(_parser().parse_args())
    except (NotRunError, CalibError) as error:
        sys.exit(str(error))

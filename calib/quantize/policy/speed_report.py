"""The part of a policy's report that says how fast it is, and whether that is fast enough."""

from collections.abc import Mapping
from typing import Any

from calib.policy.latency import STAGES
from calib.report.report import Bar, Note, Report, Table, Tile, Verdict

Quality = Mapping[str, Any]

_TITLES = {
    "processor": "resizing, prompt and scaling",
    "embed": "vision and embeddings",
    "prefill": "language model",
    "step": "action head, all steps",
}


def add_speed(report: Report, quality: Quality) -> None:
    before, after = (quality["latency_seconds"][key] for key in ("original", "compact"))
    runtime = "ONNX Runtime" if quality["folder"] == "onnx" else "PyTorch"
    remark = f"original: {_milliseconds(before)}" if before else ""
    report.tiles.append(Tile(_milliseconds(after), "for a call", remark))
    if before:
        is_faster = after < before
        ratio = before / after if is_faster else after / before
        report.tiles.append(Tile(f"{ratio:.1f}×", "as fast" if is_faster else "as slow"))
    if verdict := _keeps_up(quality):
        report.verdicts.append(verdict)

    stages = quality["latency_by_stage"]
    times = [(_TITLES[s], stages.get("original", {}).get(s), stages["compact"][s]) for s in STAGES]
    times.append(("the whole call", before, after))
    rows = [
        [title, _milliseconds(old), _milliseconds(new), f"{new / old:.2f}" if old else "-"]
        for title, old, new in times
    ]
    longest = max(before or 0, after)
    bars = [
        [*([Bar(old / longest, role="baseline")] if old else []), Bar(new / longest)]
        for _, old, new in times
    ]
    threads = f"{quality['threads']} thread{'s' if quality['threads'] > 1 else ''}"
    where = f"the CPU, with {threads}" if quality["device"] == "cpu" else quality["device"]
    note = "These are median times for one observation on this machine" + (
        ", with the two policies called in turn. The original, in grey, runs in PyTorch."
        if before
        else ". The original is too large to be timed here, but calib evaluate times both."
    )
    advice = ""
    if target := quality["imitated"]:
        advice = f"This is the compact policy in PyTorch. The runtime of {target} was not timed."
    elif runtime == "PyTorch" and quality["device"] == "cpu" and before and after > before:
        advice = "In PyTorch, packed weights save memory and no time. For speed, use target=onnx."
    table = Table(["", "original", "quantized", "ratio"], rows, bars)
    report.add(f"Latency in {runtime} on {where}", Note(note), table, advice, printed=True)


def _keeps_up(quality: Quality) -> Verdict | None:
    """Whether the next chunk can be computed while the robot plays the last one."""
    chunk, seconds = quality["chunk"], quality["latency_seconds"]["compact"]
    if not chunk or quality["imitated"]:
        return None
    actions = f"{chunk['actions']} action{'s' if chunk['actions'] > 1 else ''}"
    if not chunk["fps"]:
        return Verdict(
            f"With {actions} a chunk, this machine keeps up with a robot that plays up to "
            f"{chunk['actions'] / seconds:.3g} actions a second. The dataset states no rate; give "
            "it as dataset.fps.",
            True,
        )
    lasts = chunk["actions"] / chunk["fps"]
    times = f"it takes {_milliseconds(seconds)}, and {actions} at {chunk['fps']:g} Hz "
    times += f"{'last' if chunk['actions'] > 1 else 'lasts'} {_milliseconds(lasts)}"
    if seconds <= lasts:
        return Verdict(f"Here a chunk is ready before the last one is used up: {times}.", True)
    fixes = ["target=onnx"] if quality["folder"] != "onnx" else []
    fixes += ["a lower model.num_steps"] if (quality["num_steps"] or 1) > 1 else []
    tried = f" Try {' or '.join(fixes)}." if fixes else ""
    return Verdict(f"Here the robot would wait for each chunk: {times}.{tried}", False)


def _milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{1000 * seconds:,.{0 if seconds >= 0.1 else 1}f} ms"

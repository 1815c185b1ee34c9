"""`<name>_frames.parquet`: one row per sample, saying where it came from."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from calib.contracts.sampler import Pick

_REQUIRED = {
    "dataset": pa.string(),
    "episode": pa.int64(),
    "step": pa.int64(),
    "task": pa.string(),
    "seq_len": pa.int64(),
}
_WHERE_THEY_APPLY = {
    "steps": pa.list_(pa.int64()),
    "target_step": pa.int64(),
    "chain_position": pa.int64(),
    "terminal": pa.bool_(),
}


def frame_row(dataset: str, pick: Pick, task: str, seq_len: int) -> dict[str, Any]:
    return {
        "dataset": dataset,
        "episode": pick.episode,
        "step": pick.step,
        "task": task,
        "seq_len": seq_len,
        "steps": list(pick.steps) if len(pick.steps) > 1 else None,
        "target_step": pick.target_step,
        "chain_position": pick.chain_position,
        "terminal": pick.terminal,
    }


def pick_of(row: Mapping[str, Any]) -> Pick:
    """The inverse of `frame_row`."""
    steps = tuple(row.get("steps") or (row["step"],))
    chain = (row.get(key) for key in ("target_step", "chain_position", "terminal"))
    return Pick(row["episode"], steps, *chain)


def frames_table(rows: Sequence[Mapping[str, Any]]) -> pa.Table:
    optional = {
        name: kind
        for name, kind in _WHERE_THEY_APPLY.items()
        if any(row.get(name) is not None for row in rows)
    }
    return pa.Table.from_pylist(list(rows), pa.schema(_REQUIRED | optional))


def count_tasks(episodes: Iterable[tuple[str, str, int | None]]) -> list[tuple[str, str, int, int]]:
    """Count each task's episodes and frames, given every sample's dataset, task and episode."""
    frames: dict[tuple[str, str], list[int | None]] = defaultdict(list)
    for dataset, task, episode in episodes:
        frames[dataset or "", task or ""].append(episode)
    return [(*key, len(set(found) - {None}), len(found)) for key, found in sorted(frames.items())]

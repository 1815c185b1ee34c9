"""A compact policy's figures in words and tables, for the terminal and the page alike."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from calib.base.terminal import format_size
from calib.evaluate.tables import Table

Quality = Mapping[str, Any]

_ANSWERS = {"actions": "action", "values": "value", "logits": "logit"}
_YARDSTICKS = {
    "plain": "the same types, rounded plainly",
    "noise": "the original, with other noise",
}
_PLACES = ("set", "holdout")


def asked_for(quality: Quality) -> str:
    """The key that chose the types, as it is typed."""
    keys = {"bits": "bits", "size": "size", "recipe": "recipe_file", "type": "type"}
    key, value = next((k, quality[name]) for k, name in keys.items() if quality.get(name))
    if isinstance(value, int) and key == "size":
        return f"size={value / 10**6:g}MB"
    return f"{key}={value:g}" if isinstance(value, float) else f"{key}={value}"


def headline(quality: Quality) -> str:
    bits = quality["bits_per_weight"]
    spent = f": {bits:.2f} bits a weight in" if bits else ", in"
    return (
        f"{quality['family']} with {asked_for(quality)} and method={quality['method']}{spent} "
        f"{_listed(quality['parts'])}."
    )


def error_name(quality: Quality) -> str:
    return f"relative {_ANSWERS.get(quality.get('answer', ''), 'action')} error"


def origin_table(quality: Quality) -> Table:
    checkpoint = quality["checkpoint"]
    rows = [["checkpoint", checkpoint["location"], _short(checkpoint)]]
    for title, key in zip(("calibration", "holdout"), _PLACES, strict=True):
        samples = quality[key] or {}
        datasets = samples.get("datasets", ())
        source = f" of {samples['episodes']} episodes in " if datasets else ""
        source += _listed([dataset["location"] for dataset in datasets])
        counted = f"{samples['frames']} frames{source}" if samples else "none"
        rows.append([title, counted, samples.get("id", "")[:12]])
    return Table(["", "made from", "fingerprint"], [*rows, ["seed", str(quality["seed"]), ""]])


def _short(checkpoint: Mapping[str, Any]) -> str:
    return str(checkpoint["commit"] or checkpoint["fingerprint"])[:12]


def errors_beside_yardsticks(quality: Quality) -> dict[str, float]:
    found = {"this policy": quality["relative_action_error"]}
    found |= {
        f"its {kind} alone": error for kind, error in quality.get("error_by_kind", {}).items()
    }
    for key, title in _YARDSTICKS.items():
        is_itself = key == "plain" and quality["method"] == "plain"
        if quality["yardsticks"][key] is not None and not is_itself:
            found[title] = quality["yardsticks"][key]
    return found


def error_table(title: str, errors: Mapping[str, float], measure: str = "error") -> Table:
    return Table([title, measure], [[name, f"{error:#.3g}"] for name, error in errors.items()])


def dropped(quality: Quality) -> str:
    """So that the saving is not all taken for the rounding's."""
    unread, whole = quality["unread_bytes"], quality["original_bytes"]
    if not unread:
        return ""
    return (
        f"Of the original's {format_size(whole)}, {format_size(unread)} are tensors that acting "
        "never reads. They are dropped, not rounded."
    )


def cost_table(quality: Quality) -> Table:
    memory, seconds = quality["memory_bytes"], quality["latency_seconds"]
    pairs = {
        "on disk": (quality["original_bytes"], quality["bytes"]),
        f"weights in memory ({quality['dtype']})": (memory["original"], memory["compact"]),
    }
    rows = [[k, format_size(a), format_size(b), _ratio(a, b)] for k, (a, b) in pairs.items()]
    before, after = seconds["original"], seconds["compact"]
    times = [f"{1000 * time:,.1f} ms" if time else "-" for time in (before, after)]
    rows.append([f"latency ({quality['device']})", *times, _ratio(before, after)])
    return Table(["", "original", "compact", "ratio"], rows)


def _ratio(before: float | None, after: float) -> str:
    return f"{after / before:.2f}" if before else "-"


def bits_table(quality: Quality) -> Table | None:
    """What each part got. None until the types are chosen."""
    by_part = defaultdict(list)
    for item in quality.get("allocation") or ():
        by_part[item["part"]].append(item)
    rows = []
    for part, items in by_part.items():
        weights = sum(item["weights"] for item in items)
        bits = sum(item["weights"] * item["bits"] for item in items)
        kinds = Counter(item["type"] or "kept" for item in items)
        types = ", ".join(f"{count}×{kind}" for kind, count in kinds.most_common())
        rows.append([part, types, f"{weights / 10**6:.3g} M", f"{bits / weights:.2f}"])
        rows[-1].append(format_size(bits / 8))
    return Table(["part", "matrices", "weights", "bits", "size"], rows) if rows else None


def exceptions(quality: Quality) -> dict[str, list[str]]:
    """The matrices that do not simply have the type asked for, by what was done instead."""
    grouped = defaultdict(list)
    for name, treatment in quality["exceptions"].items():
        grouped[treatment].append(name)
    return dict(sorted(grouped.items(), key=lambda item: -len(item[1])))


def counted(names: list[str]) -> str:
    return "1 matrix" if len(names) == 1 else f"{len(names)} matrices"


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))

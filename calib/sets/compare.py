"""Whether two sets belong together, and whether they overlap."""

from typing import Any

from calib.errors import shortlist
from calib.sets.calibration_set import CalibrationSet


def differences(a: CalibrationSet, b: CalibrationSet) -> list[str]:
    """What keeps two sets' samples from being calibration data for one model."""
    first, second = _traits(a), _traits(b)
    found = [
        f"{key}: {first.get(key)} against {second.get(key)}"
        for key in first | second
        if first.get(key) != second.get(key)
    ]
    known = {dataset["fingerprint"]: dataset for dataset in a.provenance.get("datasets", ())}
    for dataset in b.provenance.get("datasets", ()):
        for key in ("cameras", "orientation", "convention"):
            theirs = known.get(dataset["fingerprint"], dataset).get(key)
            if str(theirs) != str(dataset.get(key)):  # As text, so that the order counts.
                found.append(f"{key} of {dataset['name']}: {theirs} against {dataset.get(key)}")
    one, two = ((s.provenance.get("model") or {}).get("checkpoint") for s in (a, b))
    if one and two:
        shared = one["files"].keys() & two["files"].keys()
        changed = sorted(name for name in shared if one["files"][name] != two["files"][name])
        if one["commit"] and two["commit"] and one["commit"] != two["commit"]:
            changed.append("their commit")
        if changed:
            found.append(
                f"checkpoint: {one['location']} and {two['location']} "
                f"differ in {shortlist(changed)}"
            )
    return found


def _traits(samples: CalibrationSet) -> dict[str, Any]:
    model = samples.provenance.get("model") or {}
    return {
        "content": samples.content,
        "model": model.get("plugin", f"unrecorded ({samples.metadata['model']})"),
        "width": samples.metadata["hidden_dim"],
        **{f"layout.{key}": value for key, value in model.get("layout", {}).items()},
    }


def shared_episodes(a: CalibrationSet, b: CalibrationSet) -> int:
    """Counted by content, so a copy of an episode in another split or dataset counts too."""
    first, second = (
        {e["fingerprint"] for d in s.provenance["datasets"] for e in d["episodes"].values()}
        for s in (a, b)
    )
    return len(first & second)

"""What a checkpoint is, from its small files and the headers of its weights."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from calib.base.errors import CalibError
from calib.contracts.tensor_index import PARTS
from calib.files.weight_files import require_float
from calib.policy.model import PolicyModel
from calib.policy.recognition import open_model

_SHOWN = ("answer", "cameras", "state_width", "action_width", "chunk", "statistics")
_KEYS = ("checkpoint", "family", "variant", *_SHOWN, "robots", "bytes_by_part")


def describe_checkpoint(location: str, **options: Any) -> dict[str, Any]:
    """What `calib inspect` shows. Of several `robots`, the first is described. `problems` lists
    what would stop `load_policy`."""
    model = open_model({"plugin": "auto", "checkpoint": location, **options})
    about: dict[str, Any] = {"checkpoint": model.checkpoint.label, "family": model.family}
    about["variant"] = model.variant
    problems: list[str] = []
    with _noting(problems):
        processor = model.processor(next(iter(model.robots), None))
        about |= {key: getattr(processor, key) for key in _SHOWN} | {"robots": list(model.robots)}
    with _noting(problems):
        model.processor().require_complete()
    with _noting(problems):
        about["bytes_by_part"] = _sizes(model)
    return dict.fromkeys(_KEYS) | about | {"problems": list(dict.fromkeys(problems))}


@contextmanager
def _noting(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except CalibError as error:
        problems.append(str(error))


def _sizes(model: PolicyModel) -> dict[str, int] | None:
    """The bytes of each part, or None if finding them would take a download. What acting never
    reads is counted as `unread`."""
    checkpoint = model.checkpoint
    if not checkpoint.has_weights_on_disk():
        return None
    tensors, sizes = model.tensors, Counter[str]()
    tensors.stored(tensors.table)  # That refuses a checkpoint which is quantized already.

    def part(name: str) -> str:
        return "unread" if tensors.is_unread(name) else tensors.part(name)

    for name in checkpoint.weight_map:
        sizes[part(name)] += (stored := checkpoint.tensor(name)).nbytes
        if tensors.unread is not None and name.endswith(".weight") and part(name) != "unread":
            require_float(checkpoint.label, name, stored)
    for module, file in checkpoint.attached.items():
        if checkpoint.has(file):
            sizes[part(f"{module}.")] += checkpoint.source.path(file).stat().st_size
    return {name: sizes[name] for name in (*PARTS, "table", "unread")}

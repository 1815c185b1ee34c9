"""`Policy.save`: a loaded network's weights, written as a checkpoint like the one it came from."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from calib.base.errors import CalibError, shortlist
from calib.files.arrays import Array, ComputedArray, StoredArray
from calib.files.drafts import Draft
from calib.files.publishing import holding
from calib.nn.changes import hooked, rebuilt
from calib.nn.network import Network
from calib.nn.tensors import to_numpy
from calib.policy.upstream import are_equal, placeless, write_checkpoint
from calib.policy.weights import read_tensor


def save(network: Network, original: Network, folder: Path, drop_hooks: bool) -> Path:
    """`original` is the same network as its files describe it, and needs no weights."""
    _require_storable(network, original, drop_hooks)
    tensors = network.tensors
    with holding(folder.parent, f".{folder.name}.lock"):
        if folder.exists() and (folder.is_file() or any(folder.iterdir())):
            raise CalibError(f"{folder} exists already. Give a new folder, or an empty one.")
        changed = _changed(network)
        if lost := placeless(tensors, changed):
            raise CalibError(
                f"{tensors.checkpoint.label} does not store {shortlist(lost, 3)} as the policy "
                "reads them, so upstream would not load the new values. Leave those unchanged."
            )
        _require_tie_kept(network, changed)
        with Draft(folder.with_name(f".{folder.name}.unfinished")) as draft:
            small_files = tensors.checkpoint.small_files()
            write_checkpoint(tensors, changed, draft.folder, small_files.__contains__)
            if folder.exists():
                folder.rmdir()  # Windows replaces no folder, not even an empty one.
            draft.folder.rename(folder)
    return folder


def _require_storable(network: Network, original: Network, drop_hooks: bool) -> None:
    """Refuse a policy that would act otherwise once it is loaded again."""
    if (checkpoint := network.tensors.checkpoint).compact:
        raise CalibError(
            f"{checkpoint.label} is a compact policy, which lacks some of upstream's tensors. "
            "Quantize with target=checkpoint, and load and change that folder."
        )
    if not drop_hooks and (names := hooked(network)):
        raise CalibError(
            f"There are hooks on {shortlist(names, 3)}, and a checkpoint cannot hold those. "
            "Remove them, or save the weights alone with drop_hooks=True."
        )
    if names := rebuilt(network, original):
        raise CalibError(
            f"The network differs from its checkpoint's in {shortlist(names, 3)}, and only the "
            "values of weights can be saved. Fold the change into the weights of the original "
            "modules. calib.evaluate_policy(policy=…) can judge the policy as it is."
        )


def _changed(network: Network) -> dict[str, StoredArray]:
    """The parameters whose values are not those that were loaded. The others keep their bytes, so
    a policy that was loaded in bfloat16 loses nothing."""
    changed: dict[str, StoredArray] = {}
    for name, parameter in network.named_parameters(remove_duplicate=False):
        stored = network.tensors.stored(name)
        before, now = read_tensor(stored), parameter.detach().cpu()
        if torch.equal(before.to(now.dtype), now):
            continue
        if not now.isfinite().all():
            raise CalibError(f"{name} holds NaN or infinity. Check what changed it.")
        if torch.equal(now.to(before.dtype).to(now.dtype), now):
            values, dtype = partial(_as_array, parameter, before.dtype), stored.dtype
        else:
            values, dtype = partial(_as_array, parameter, torch.float32), np.dtype(np.float32)
        changed[name] = ComputedArray(stored.path, 0, dtype, stored.shape, values)
    return changed


def _as_array(parameter: Tensor, dtype: torch.dtype) -> Array:
    return to_numpy(parameter.to(dtype))


def _require_tie_kept(network: Network, changed: dict[str, StoredArray]) -> None:
    """The network holds the token table and the output matrix apart, where upstream has one."""
    tensors = network.tensors
    if "lm_head" not in network.paths or not tensors.is_tied:
        return
    pair = tensors.table, f"{network.paths['lm_head']}.weight"
    was_tied = changed.keys() & pair and are_equal(*map(tensors.stored, pair))
    if was_tied and not torch.equal(*(network.get_parameter(name).float() for name in pair)):
        raise CalibError(
            f"{pair[0]} and {pair[1]} are one tensor in this checkpoint, and now differ. Give "
            "both the same values, or leave both unchanged."
        )

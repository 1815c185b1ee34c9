"""Accounts for every tensor of a checkpoint, so that none that matters is passed over."""

from collections.abc import Iterable

from torch import nn

from calib.base.errors import CalibError, shortlist
from calib.base.notices import warn
from calib.files.quantized import require_no_scales
from calib.nn.network import Network


def account_for_tensors(network: Network) -> None:
    """Refuse a tensor that would change a module which the network runs, if it were read.

    Such are a bias, a scale, a layer beyond the configuration's, and LoRA without its matrix.
    Call it once the parameters were looked up. A network that is built for sets judges only its
    own modules, since the others do not reach its rows.
    """
    tensors, checkpoint = network.tensors, network.tensors.checkpoint
    if checkpoint.compact:  # Its tensors were accounted for when it was made.
        if tensors.table == tensors.lm_head and tensors.embed_tokens in checkpoint.compact.unread:
            warn(
                f"An earlier calib gave {checkpoint.label} its lm_head as the token table. If the "
                "fine-tune trained its language model, that is the wrong table. Quantize it again."
            )
        return
    own = {name for name, _ in (*network.named_parameters(), *network.named_buffers())}
    paths = network.paths.values()
    held = set(checkpoint.weight_map).union(*map(checkpoint.names_under, paths))
    held -= {*own, *checkpoint.consulted, tensors.embed_tokens, tensors.lm_head}
    unknown = sorted(name for name in held if not tensors.is_unread(name))
    require_no_scales(checkpoint.label, unknown)

    layers = {name.rpartition(".")[0] for name in own}
    beside = {n for n in unknown if n.rpartition(".")[0] in layers or ".lora_" in n}
    if tensors.unread is None:  # A plugin that lists nothing may leave out layers on purpose.
        stacks = ((n, m) for n, m in network.named_modules() if isinstance(m, nn.ModuleList))
        refused, doubtful = beside, _under(unknown, (f"{n}.{len(stack)}" for n, stack in stacks))
    else:
        is_whole = network.use in ("act", "calibrate")
        refused, doubtful = beside | _under(unknown, paths), set(unknown if is_whole else ())
    if refused:
        raise CalibError(
            f"{checkpoint.label} holds {shortlist(sorted(refused), 3)}, for which the model that "
            "its configuration describes has no place. Use the configuration and the weights of "
            f"one training run. If they are only left over, add 'model.ignore=[{min(refused)},…]'."
        )
    if doubtful:
        warn(
            f"{checkpoint.label} holds {shortlist(sorted(doubtful), 3)}, which this model does not "
            "read. If it was trained with changed code that does, its actions here are not the "
            f"trained ones. Otherwise add 'model.ignore=[{min(doubtful)},…]'."
        )


def _under(names: Iterable[str], paths: Iterable[str]) -> set[str]:
    starts = tuple(f"{path}." for path in paths)
    return {name for name in names if name.startswith(starts)}

"""A pretend Apple GPU. It computes on the CPU, and refuses what the real one refuses."""

import torch
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils._pytree import tree_leaves, tree_map


def _is_there(value):
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return is_dense and getattr(value.untyped_storage(), "is_on_mps", False)


def _names(value, kind):
    return isinstance(value, str | torch.device) and str(value).partition(":")[0] == kind


class PretendMps(TorchFunctionMode):
    """A tensor is on it if it was moved there or computed from one that is."""

    operations = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.backward, torch.autograd.backward):
            with self:  # Blocks are loaded and run again on the way back.
                return redispatch_function(function, types, args, kwargs)
        given = tree_leaves((args, kwargs or {}))
        is_asked = any(_names(value, "mps") for value in given)
        if not (is_asked or any(map(_is_there, given))):
            return function(*args, **kwargs or {})
        if function == torch.Tensor.device.__get__:
            return torch.device("mps")
        if function in (torch.Tensor.numpy, torch.Tensor.__array__):
            raise TypeError("can't convert mps:0 device type tensor to numpy.")
        args, kwargs = tree_map(lambda v: "cpu" if _names(v, "mps") else v, (args, kwargs or {}))
        result = function(*args, **kwargs)
        if function is torch.Tensor.cpu or any(_names(value, "cpu") for value in given):
            return result.clone()
        if is_asked and isinstance(result, torch.Tensor):
            result = result.clone()
        for tensor in (leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            if tensor.dtype == torch.float64:
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype.")
            tensor.untyped_storage().is_on_mps = True
            self.operations += 1
        return result

"""Which policies are small enough to be held whole while they are measured."""

from calib.base.runtime import Runtime
from calib.nn.network import Network

_HELD_WHOLE = 2 * 10**9  # bytes. A larger policy is only ever held a block at a time.


def expanded_bytes(network: Network, runtime: Runtime) -> int:
    return sum(parameter.numel() for parameter in network.parameters()) * runtime.itemsize


def is_small(network: Network, runtime: Runtime) -> bool:
    return expanded_bytes(network, runtime) <= _HELD_WHOLE

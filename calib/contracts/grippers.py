"""Checks that a policy's gripper commands have the range that a robot takes."""

import numpy as np

from calib.base.errors import CalibError
from calib.contracts.conventions import CONVENTIONS, Convention
from calib.contracts.processor import Processor

_LIBERO = CONVENTIONS["libero"]


def has_open_x_gripper(processor: Processor) -> bool:
    """Whether the policy's gripper runs from 0 (closed) to 1 (open), as in Open-X.

    Some families always learn that range, and are recognised by converting their commands for
    LIBERO. If the statistics are another robot's, the policy has learnt that robot's own values.
    """
    if processor.answer != "actions":
        return False
    ones = np.ones((1, processor.action_width), np.float32)
    converts = bool(processor.commands(ones, _LIBERO)[0, -1] != 1)
    return converts and (processor.action_bounds() is None or _has_liberos_widths(processor))


def may_have_converted_gripper(processor: Processor) -> bool:
    """Whether the policy may have learnt other gripper values than its robot takes.

    Besides the Open-X families, this holds for any policy with LIBERO's widths and a gripper from 0
    to 1, because many copies of LIBERO's data were converted for OpenVLA.
    """
    bounds = processor.action_bounds()
    if bounds is not None and _has_liberos_widths(processor):
        least, most = bounds[:, -1]
        if least > -0.5 and most < 1.5:
            return True
    return has_open_x_gripper(processor)


def require_fitting_gripper(processor: Processor, convention: Convention, fix: str) -> None:
    """Refuse a policy whose statistics show that it cannot command this robot's gripper."""
    bounds = processor.action_bounds()
    if bounds is not None and (doubt := convention.doubt(processor.commands(bounds, convention))):
        raise CalibError(f"The policy's training data {doubt} {fix}")


def _has_liberos_widths(processor: Processor) -> bool:
    widths = processor.state_width, processor.action_width
    return widths == (_LIBERO.state_width, _LIBERO.action_width)

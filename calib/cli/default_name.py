"""The name of a set that was given none: its model, its dataset and its sampler."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from calib.base.errors import CalibError
from calib.base.notices import recording
from calib.contracts.opening import open_reader
from calib.policy.recognition import open_model

_WORD_BYTES = 60


def default_name(choices: Mapping[str, str], config: Mapping[str, Any]) -> str:
    """The options that were chosen, with what the files say in place of `auto`."""
    words = [_word(group, choices[group], config[group]) for group in ("model", "dataset")]
    part = config["sampler"].get("part", "all")
    words += [choices["sampler"]] if part == "all" else [choices["sampler"], str(part)]
    return "_".join(words).replace("/", "_")


def _word(group: str, option: str, config: Mapping[str, Any]) -> str:
    # The job opens both again, and is the one to report their faults.
    with suppress(CalibError), recording(quiet=True):
        if option == "auto":
            found = open_model(config).family if group == "model" else open_reader(config).name
            plain = re.sub(r"[^\w.-]+", "-", found).encode()[:_WORD_BYTES].decode(errors="ignore")
            return plain.strip("-.") or group
    return option

"""Bounds on what a file may claim, far above real use, so that bad input is refused quickly."""

from calib.base.errors import DamagedDataError

RECORD_BYTES = 2**31 - 1  # also protobuf's own limit
DECOMPRESSED_BYTES = 2**30
DOCUMENT_BYTES = 2**28  # JSON files, pickles and safetensors headers
IMAGE_PIXELS = 2**26
NESTING = 32
EPISODE_STEPS = 10**7
SHARDS = 10**6
SAMPLES = 10**8
ROWS = 2**17  # of one sample
WIDTH = 2**17


def require_within(value: int, limit: int, what: str) -> None:
    if not 0 <= value <= limit:
        raise DamagedDataError(f"{what} is {value:,}, and the limit is {limit:,}.")

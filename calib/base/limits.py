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
ROWS = 2**17  # tokens of one sample
WIDTH = 2**17  # of a token's vector, a state or an action
THREADS = 1024
CHUNK = 2**10  # actions predicted at once; policies use up to about 100
INSTRUCTION = 2**14  # characters; datasets have up to a few hundred


def require_within(value: int, limit: int, what: str) -> None:
    if not 0 <= value <= limit:
        raise DamagedDataError(f"{what} is {value:,}, and the limit is {limit:,}.")


def require_instruction(text: object) -> None:
    """Refuse what no tokenizer can take, or what would make a prompt too long to hold."""
    if not isinstance(text, str):
        raise DamagedDataError(f"The instruction is {text!r:.60}, which is not text.")
    require_within(len(text), INSTRUCTION, "The instruction's length in characters")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise DamagedDataError(
            f"The instruction {text[:60]!r} holds {text[error.start]!r}, which is not valid "
            "Unicode: half of a character, such as an emoji that was cut."
        ) from None

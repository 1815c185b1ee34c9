"""Why a request to Hugging Face failed, and what to do about it."""

import re
from collections.abc import Iterator

from huggingface_hub.errors import (
    DisabledRepoError,
    GatedRepoError,
    HfHubHTTPError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
)

from calib.base.errors import first_line

_PASSING = (408, 429, 500, 502, 503, 504)


def explain(error: BaseException) -> str:
    """The cause and the fix, as sentences."""
    if answer := _answer(error):
        return _explain_answer(answer)
    if any(isinstance(cause, OfflineModeIsEnabled) for cause in _causes(error)):
        return "HF_HUB_OFFLINE forbids asking the hub. Unset it to download."
    if isinstance(error, OSError) and error.errno:
        return f"{first_line(error)} Make room in the cache, or move it with HF_HOME."
    cause = first_line(error.__cause__ or error)
    return f"The hub is out of reach: {cause} Check the connection, and HF_ENDPOINT if it is set."


def _explain_answer(answer: HfHubHTTPError) -> str:
    status = answer.response.status_code
    reason = " ".join((answer.server_message or answer.response.reason_phrase).split())
    said = f"The hub answered {status}: {reason.rstrip('.')}."
    if isinstance(answer, GatedRepoError):
        return "It is gated. Accept its terms on Hugging Face, and run `hf auth login`."
    if isinstance(answer, DisabledRepoError):
        return said
    if status == 401:
        return (
            f"{said} Your token is missing, expired or revoked. Run `hf auth login --force`, and "
            "correct HF_TOKEN if it is set, since that comes first."
        )
    if status == 403:
        return (
            f"{said} A fine-grained token needs the permission to read this repository, or "
            "public gated ones. Grant it in the token's settings, or log in with a read token."
        )
    if (delay := retry_delay(answer)) is not None:
        return f"{said} Try again {f'in {delay} s' if delay else 'later'}."
    return said


def retry_delay(error: BaseException) -> int | None:
    """The seconds that the hub asks to wait, 0 if it names none, or None if waiting cannot help."""
    answer = _answer(error)
    if answer is None or answer.response.status_code not in _PASSING:
        return None
    headers = answer.response.headers
    named = re.fullmatch(r"(\d+)", headers.get("Retry-After", ""))
    named = named or re.search(r"\br=0;\s*t=(\d+)", headers.get("RateLimit", ""))
    return int(named[1]) if named else 0


def is_unknown_repository(error: BaseException) -> bool:
    return isinstance(error, RepositoryNotFoundError) and not isinstance(error, GatedRepoError)


def is_out_of_reach(error: BaseException) -> bool:
    return _answer(error) is None


def _answer(error: BaseException) -> HfHubHTTPError | None:
    """The client reports most refusals as a bad connection, with the hub's answer as the cause."""
    return next((cause for cause in _causes(error) if isinstance(cause, HfHubHTTPError)), None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__

"""Whether a frame is framed as the training data was: its black bars, and its proportions."""

from calib.files.arrays import Array

Size = tuple[int, int]
"""Height and width."""

_THINNEST_BAR = 0.05  # of the side. Padding a frame of 5:4 to a square gives twice that.
_RATIO_TOLERANCE = 1.1  # Neighbouring usual formats, such as 4:3 and 3:2, differ by more.


def without_bars(frames: Array, trained: Size | None) -> Array:
    """[T, H, W, 3] less the bars of zeros that openpi's clients add to make a frame square.

    Frames of the very size that the policy was `trained` on keep them: it may have had them too.
    """
    count, height, width, _ = frames.shape
    if height != width or (height, width) == trained or frames[:, 0, 0].any():
        return frames
    lines = frames.reshape(count, height, -1).max(axis=0)  # Long rows are the quickest to reduce.
    rows = _between_bars(lines.max(axis=1) > 0)
    columns = _between_bars(lines.max(axis=0).reshape(width, -1).max(axis=1) > 0)
    if rows and not columns:
        return frames[:, rows]
    if columns and not rows:
        return frames[:, :, columns]
    return frames  # With black on all four sides, it is the scene that is dark.


def framing_doubt(frames: Array, trained: Size | None, centres_frames: bool) -> str | None:
    """Say how [T, H, W, 3] differs from the training frames, to follow "The image of CAMERA"."""
    if without_bars(frames, trained).shape != frames.shape:
        if centres_frames:
            return None
        return (
            "has black bars of padding, which change its aspect ratio. Unless the training data "
            "had the same, give the camera's own frame: the policy does its own resizing."
        )
    # A fine-tune may keep its base model's image shapes, which are square, so those say nothing.
    if trained is None or trained[0] == trained[1]:
        return None
    change = (frames.shape[2] / frames.shape[1]) / (trained[1] / trained[0])
    if max(change, 1 / change) <= _RATIO_TOLERANCE:
        return None
    return (
        f"has another aspect ratio than the checkpoint's height of {trained[0]} and width of "
        f"{trained[1]}. Give frames as they were in training, with no cropping or padding."
    )


def _between_bars(is_lit: Array) -> slice | None:
    """The rows or columns between two black bars, if there are such. The second bar may be one line
    thicker, and the scene beside a bar may be dark too."""
    first, last = int(is_lit.argmax()), int(is_lit[::-1].argmax())
    if (bar := min(first, last)) < _THINNEST_BAR * len(is_lit):
        return None
    return slice(bar, len(is_lit) - min(last, bar + 1))

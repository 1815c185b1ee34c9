"""A `Report`, and the blocks that its sections are made of. All of its text is plain text.

A command fills one report. `terminal.print_report`, `page.render_page` and
`calib.tracking.reports.log_report` show it, and know nothing of the command.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self


class Bar(NamedTuple):
    share: float
    """The length of the bar, from 0 to 1."""
    interval: tuple[float, float] | None = None
    role: str = "policy"


@dataclass(frozen=True)
class Table:
    header: Sequence[str] | None
    rows: Sequence[Sequence[Any]]
    bars: Sequence[Sequence[Bar]] = ()
    """The bars that a page draws at the end of each row."""
    text_columns: int = 1
    """How many of the first columns hold text. The others hold figures."""

    @classmethod
    def of(cls, records: Sequence[Mapping[str, Any]]) -> Self:
        return cls(list(records[0]), [list(record.values()) for record in records])


class Note(NamedTuple):
    """An explanation in grey, which only a page has room for."""

    text: str
    link: tuple[str, str] | None = None
    """The name of a file beside the page, and the words that link to it."""


class Code(NamedTuple):
    text: str


class Details(NamedTuple):
    """Long text, which a page folds away behind its summary. The terminal shows the summary."""

    summary: str
    text: str


class Picture(NamedTuple):
    task: str
    episode: int
    step: int
    images: list[str]
    """The frame's cameras, as base64 JPEGs."""
    remark: str = ""


class Gallery(NamedTuple):
    pictures: Sequence[Picture]


class Drawing(NamedTuple):
    """A part of a page that has a template of its own, in `calib/report/templates`."""

    template: str
    values: Mapping[str, Any]


class Histogram(NamedTuple):
    """Whole numbers, whose distribution W&B draws."""

    values: Sequence[int]


Block = str | Table | Note | Code | Details | Gallery | Drawing


class Section(NamedTuple):
    title: str
    blocks: list[Block]
    printed: bool
    """Whether the terminal shows it too."""
    half: bool
    """Whether a wide page may put another section beside it."""


class Tile(NamedTuple):
    """A headline figure at the top of a page."""

    value: str
    label: str
    remark: str = ""


class Verdict(NamedTuple):
    text: str
    is_good: bool
    points: Sequence[str] = ()


@dataclass
class Report:
    title: str
    lead: str = ""
    tiles: list[Tile] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)
    warnings: Sequence[str] = ()
    """Only a page lists them, since the terminal showed each when it arose."""
    sections: list[Section] = field(default_factory=list)
    files: Mapping[str, Path] = field(default_factory=dict)
    """What was written, by kind. The kind `report` is the page, which W&B gets too."""

    logged: dict[str, Any] = field(default_factory=dict)
    """What W&B gets: numbers, text, a `Table`, a `Gallery`, a `Histogram`, a picture's `Path`,
    or a `Report`'s page."""
    logged_config: Mapping[str, Any] = field(default_factory=dict)
    """The settings that were settled only during the work."""
    artifact: Path | None = None
    """The file that lists the set or the compact policy which W&B is to keep."""
    row: dict[str, Any] = field(default_factory=dict)
    """The job's row in the table of a sweep, with the place of its output as `result`."""

    def add(
        self, title: str, *blocks: Block | None, printed: bool = False, half: bool = False
    ) -> None:
        """Add a section of the blocks that are not None or empty text, if there are any."""
        if present := [block for block in blocks if block]:
            self.sections.append(Section(title, present, printed, half))


def bars(values: Iterable[float], whole: float | None = None) -> list[list[Bar]]:
    """A bar for each row of a table, as a share of `whole`, or else of the largest value."""
    listed = list(values)
    return [[Bar(value / (whole or max(listed) or 1))] for value in listed]


def error_table(header: Sequence[str] | None, errors: Iterable[tuple[str, float]]) -> Table:
    listed = list(errors)
    rows = [[name, f"{error:#.3g}"] for name, error in listed]
    return Table(header, rows, bars(error for _, error in listed))


def numbers(values: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """The entries that are numbers, which W&B can chart."""
    return {prefix + key: value for key, value in values.items() if isinstance(value, int | float)}

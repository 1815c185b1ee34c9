"""A report in the terminal: its lead, its verdicts, its printed sections and its files."""

from calib.base.terminal import print_table, printable
from calib.report.report import Block, Code, Details, Report, Table


def print_report(report: Report) -> None:
    if report.lead:
        print(printable(report.lead), end="\n\n")
    for verdict in report.verdicts:
        lines = [f"{verdict.text}: {point}" for point in verdict.points] or [verdict.text]
        print(printable("\n".join(lines)), end="\n\n")
    for section in report.sections:
        if section.printed:
            for block in (section.title, *section.blocks):
                _print_block(block)
            print()
    if report.files:
        print_table(None, [(_title(kind), path) for kind, path in report.files.items()])


def _title(kind: str) -> str:
    return "ONNX:" if kind == "onnx" else f"{kind.capitalize()}:"


def _print_block(block: Block) -> None:
    match block:
        case str() if block:
            print(printable(block))
        case Table():
            print_table(block.header and list(map(printable, block.header)), block.rows)
        case Code(text) | Details(text, _):
            print(" ", printable(text))

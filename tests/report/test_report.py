"""One report, in the terminal and on a page."""

from pathlib import Path

from calib.report.page import render_page
from calib.report.report import Code, Details, Note, Report, Table, Tile, Verdict, error_table
from calib.report.terminal import print_report


def test_the_terminal_shows_the_printed_sections_and_the_page_all(capsys):
    report = Report("title", "lead", files={"figures": Path("a.json")}, warnings=["a warning"])
    report.add("shown", "words", Note("an aside"), error_table(None, [("x", 0.5)]), printed=True)
    report.add("long", "more words")
    report.add("a section without content", None, "", printed=True)
    print_report(report)
    assert " ".join(capsys.readouterr().out.split()) == "lead shown words x 0.500 Figures: a.json"
    page = render_page(report)
    assert all(text in page for text in ("a warning", "an aside", "0.500", "more words"))
    assert "a section without content" not in page


def test_all_text_stays_text(capsys):
    text = '"><script>\x1b[2J'
    report = Report(text, text, [Tile(text, text, text)], [Verdict(text, False, [text])], [text])
    blocks = (text, Table([text] * 2, [[text] * 2]), Note(text, (text, text)), Code(text))
    report.add(text, *blocks, Details(text, text), printed=True)
    print_report(report)
    assert "<script" not in render_page(report) and "\x1b" not in capsys.readouterr().out

"""What `calib quantize` prints."""

from collections.abc import Mapping
from typing import Any

from calib.base.terminal import format_size, print_table, printable
from calib.evaluate import tables
from calib.evaluate.results import closed_evaluation
from calib.quantize.language.page import MEASURES
from calib.quantize.policy import summary
from calib.quantize.result import Result


def print_language_model(result: Result) -> None:
    _print_files(result)
    if quality := result.quality:
        layers = (
            f"{quality['layer_bits_per_weight']:.2f} in the layers; {format_size(quality['bytes'])}"
        )
        rows = [("bits_per_weight", f"{quality['bits_per_weight']:.2f}", layers)]
        rows += [(k, f"{quality[k]:.4g}", v) for k, v in MEASURES.items() if quality[k] is not None]
        print_table(None, rows)
        unmeasured = [] if quality["holdout"] else ["Add holdout=SET to measure its quality."]
        print("\n".join([*unmeasured, *quality["deployment"]]))


def print_plan(result: Result) -> None:
    assert result.quality is not None
    quality = result.quality
    _print_choices(quality)
    print_table(None, [row[:2] for row in summary.origin_table(quality).rows])
    sizes = map(format_size, (quality["bytes"], quality["original_bytes"]))
    print("\nDry run: about {} (from {}) would go to".format(*sizes), printable(result.policy))
    _print_dropped(quality)


def print_policy(result: Result) -> None:
    assert result.quality is not None
    quality = result.quality
    print()
    _print_choices(quality)
    _print(summary.cost_table(quality))
    _print_dropped(quality)
    if quality["holdout"]:
        title = f"on {quality['holdout']['frames']} held-out frames"
        errors = summary.errors_beside_yardsticks(quality)
        _print(summary.error_table(title, errors, summary.error_name(quality)))
    else:
        print("No error was measured. Add holdout=SET, or holdout_frames=64 with a dataset.\n")
    if quality["success"]:
        evaluation = closed_evaluation(quality["success"])
        _print(tables.success_table(evaluation, "original"))
        if evaluation.comparison:
            print(evaluation.comparison.summary, end="\n\n")
    _print_files(result)
    print("\nTo run it:")
    for line in (*quality["deployment"], quality["load"], quality["run"]):
        print(" ", printable(line))


def _print_choices(quality: Mapping[str, Any]) -> None:
    print(printable(summary.headline(quality)))
    for treatment, names in summary.exceptions(quality).items():
        print(f"  {summary.counted(names)}: {printable(treatment)}")
    print()
    if bits := summary.bits_table(quality):
        _print(bits)


def _print_dropped(quality: Mapping[str, Any]) -> None:
    if sentence := summary.dropped(quality):
        print(sentence, end="\n\n")


def _print(table: tables.Table) -> None:
    print_table(*table)
    print()


def _print_files(result: Result) -> None:
    print_table(None, [(f"{kind.capitalize()}:", path) for kind, path in result.files.items()])

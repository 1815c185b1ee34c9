"""The report of a quantized language model."""

from calib.base.terminal import format_size
from calib.quantize.result import Result
from calib.report.report import Note, Report, Table, Tile, Verdict, error_table, numbers

MEASURES = {
    "action_error": "mean absolute action error, in the dataset's units",
    "value_error": "mean absolute value error, in seconds",
    "kl": "KL at the positions that predict the answer, in nats",
    "hidden_error": "relative error of the states that the answer is read from",
    "signal_error": "relative error of their part that depends on the frame; 1 means it is lost",
}


def language_model_report(result: Result) -> Report:
    report, quality = Report(result.name, files=result.files), result.quality
    report.row["result"] = str(result.files.get("model") or result.files.get("imatrix"))
    if not quality:
        return report
    size, calibration = format_size(quality["bytes"]), quality["set"]
    bits, in_layers = (f"{quality[k]:.2f}" for k in ("bits_per_weight", "layer_bits_per_weight"))
    report.lead = (
        f"{quality['type']} with method={quality['method']}, calibrated on {calibration['frames']} "
        f"frames of {calibration['name']}: {size}, at {bits} bits per weight and {in_layers} in "
        "the layers."
    )
    report.tiles += [Tile(size, "on disk"), Tile(bits, "bits per weight")]
    report.tiles += [Tile(in_layers, "in the layers' matrices")]
    report.warnings = quality["warnings"]
    report.verdicts = [] if report.warnings else [Verdict("No warnings.", is_good=True)]

    title = "Against the unquantized model"
    if holdout := quality["holdout"]:
        rows = [(k, v, f"{quality[k]:.4g}") for k, v in MEASURES.items() if quality[k] is not None]
        note = Note(
            f"These were measured on {holdout['frames']} frames of {holdout['name']}. Lower is "
            "better. None of them is a robot's success rate."
        )
        table = Table(None, rows, text_columns=2)
        report.add(title, note, table, printed=True)
    else:
        report.add(title, "Nothing was measured. Add holdout=SET.", printed=True)
    if quality["action_error"]:
        report.add("Action error by dimension", error_table(None, result.errors_by_dimension()))
    report.add("What deployment still needs", *quality["deployment"], printed=True)

    types = ", ".join(f"{count} × {kind}" for kind, count in quality["tensor_types"].items())
    fallbacks = [list(item.values()) for item in quality["fallbacks"]]
    table = Table(["fell back", "asked", "got"], fallbacks, text_columns=3)
    report.add("Tensor types", f"The layers' matrices: {types}.", table if fallbacks else None)
    report.logged = {**numbers(quality), "fallbacks": Table(["tensor", "asked", "got"], fallbacks)}
    report.row |= quality | {"size": size}
    return report

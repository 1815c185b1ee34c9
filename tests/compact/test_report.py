"""What `calib quantize` shows of a whole policy."""

import base64
import html
import io
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file

import calib
from calib import CalibError
from calib.base.terminal import format_size
from calib.cli.composition import compose_request
from calib.cli.main import main
from calib.files.compact import MANIFEST, read_manifest
from calib.quantize.policy.report import grids
from tests.support import datasets


def words(text):
    return " ".join(text.split())


def page_text(result):
    page = re.sub(r"(?s)<style>.*?</style>", "", result.files["report"].read_text())
    return words(html.unescape(re.sub(r"<[^>]+>", " ", page)))


def test_its_errors_are_those_of_the_saved_folder(made, tiny):
    quality = json.loads(made.files["figures"].read_text())
    holdout = calib.load(quality["holdout"]["location"])
    seen = [holdout.observation(n) for n in range(len(holdout))]
    rough, exact = (
        np.stack(calib.load_policy(path).act_on(seen, [sample["noise"] for sample in holdout]))
        for path in (made.policy, tiny("smolvla"))
    )
    error = np.linalg.norm(rough - exact) / np.linalg.norm(exact)
    assert quality["relative_action_error"] == pytest.approx(error, rel=0.02)
    by_dimension = np.abs(rough - exact).mean(axis=(0, 1))
    assert quality["action_error_by_dimension"] == pytest.approx(by_dimension, rel=0.02)
    assert quality["bytes"] == sum(p.stat().st_size for p in made.policy.rglob("*") if p.is_file())
    assert f"{quality['relative_action_error']:#.3g} relative action error" in page_text(made)

    worst = np.linalg.norm(rough - exact, axis=(1, 2)).argmax()
    pictures = re.findall(r"base64,([\w+/=]+)", made.files["report"].read_text())
    first = np.asarray(Image.open(io.BytesIO(base64.b64decode(pictures[0]))), float)
    distances = [np.abs(first - next(iter(one.images.values()))).mean() for one in seen]
    assert len(pictures) == 2 * len(holdout) and np.argmin(distances) == worst


def test_the_page_names_its_origin_and_ends_with_the_commands(made, tiny, libero):
    text, quality = page_text(made), made.quality
    for expected in (f"checkpoint {tiny('smolvla')}", f"episodes in {libero}", "seed 42"):
        assert expected in text
    for name, error in (quality["error_by_part"] | quality["error_by_task"]).items():
        assert f"{name} {error:#.3g}" in text
    assert f"the original, with other noise {quality['yardsticks']['noise']:#.3g}" in text
    serving = f"As a server: calib serve model.checkpoint={made.policy}"
    assert text.endswith(f"{quality['load']} {serving}")


def test_the_gripper_is_named_and_judged_on_its_own_scale(made, tiny):
    quality, holdout = made.quality, calib.load(made.quality["holdout"]["location"])
    seen = [holdout.observation(n) for n in range(len(holdout))]
    rough, exact = (
        np.stack(calib.load_policy(path).act_on(seen, [sample["noise"] for sample in holdout]))
        for path in (made.policy, tiny("smolvla"))
    )
    for kind, columns in (("motion", np.s_[..., :6]), ("gripper", np.s_[..., 6])):
        error = np.linalg.norm((rough - exact)[columns]) / np.linalg.norm(exact[columns])
        assert quality["error_by_kind"][kind] == pytest.approx(error, rel=0.02)
        assert f"its {kind} alone {quality['error_by_kind'][kind]:#.3g}" in page_text(made)
    assert f"gripper {quality['action_error_by_dimension'][6]:#.3g}" in page_text(made)


def test_the_size_says_how_much_is_only_dropped(made, tiny):
    tensors = load_file(tiny("smolvla") / "model.safetensors")
    dropped = sum(tensors[name].nbytes for name in read_manifest(made.policy / MANIFEST).unread)
    assert made.quality["unread_bytes"] == dropped > 0
    assert f"{format_size(dropped)} are tensors that acting never reads" in page_text(made)


def test_users_text_stays_text(tiny, tmp_path, capsys):
    task, name = "<script>alert(1)</script> & \x1b[2J", "<i>'a' $x$ #1"
    root = datasets.rlds(tmp_path / "<b>data", datasets.episodes(task=task))
    where = [
        f"model.checkpoint={tiny('smolvla')}",
        "dataset=libero_spatial",
        f"dataset.path={root}",
    ]
    quick = ["sampler.frames=2", "holdout_frames=2", "method=plain"]
    result = calib.quantize_policy(*where, *quick, name=name, output_dir="it's; a=b,c $(x) <u>")
    page = result.files["report"].read_text()
    assert not re.search("<(script|i|u)>|<b>data", page) and "\x1b" not in capsys.readouterr().out
    assert "<script>alert(1)</script> &" in page_text(result) and name in page_text(result)
    *command, override = shlex.split(result.quality["run"])
    asked = compose_request("evaluate", [override]).config["model"]["checkpoint"]
    assert command == ["calib", "serve"] and asked == str(result.policy)
    exec(result.quality["load"], names := {"calib": calib})
    assert names["policy"].cameras


def test_the_terminal_shows_the_figures_and_what_was_padded(job, capsys):
    result = calib.quantize_policy(*job, "parts=[language,head]", "target=checkpoint")
    printed, quality = words(capsys.readouterr().out), result.quality
    padded = [name for name, done in quality["exceptions"].items() if "from 48 to 64" in done]
    line = f"{len(padded)} matrices, padded from 48 to 64 columns"
    assert line in printed and f"{line} {padded[0]}" in page_text(result)
    assert "They are dropped, not rounded." in printed
    assert f"this policy {quality['relative_action_error']:#.3g}" in printed
    for note in (*quality["deployment"], quality["run"]):
        assert note in printed and note in page_text(result)
    assert all(str(path) in printed and path.exists() for path in result.files.values())


def test_a_model_that_moves_no_robot_has_measures_of_its_own(tiny, data):
    quick = ["sampler.frames=2", "holdout_frames=2", "method=plain"]
    result = calib.quantize_policy(f"model.checkpoint={tiny('smolvlm')}", *data, *quick)
    text = page_text(result)
    assert "relative logit error" in text and f"in nats: {result.quality['kl']:.3g}" in text
    assert "By dimension" not in text and "other noise" not in text


def test_a_dry_run_shows_the_plan_and_the_size_and_writes_nothing(job, made, capsys, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    plan = calib.quantize_policy(*job, "dry_run=true", "cache_dir=cache")
    printed = words(capsys.readouterr().out)
    assert "calibration 4 frames holdout 4 frames" in printed and str(plan.policy) in printed
    assert plan.quality["bytes"] == pytest.approx(made.quality["bytes"], rel=0.15)
    assert not list(Path().iterdir())


def test_success_is_what_evaluate_gives_and_outlives_a_rerun(player, course, capsys):
    result = calib.quantize_policy(*player, course, "output_dir=out")
    printed, success = words(capsys.readouterr().out), result.quality["success"]
    alone = [f"model.checkpoint={result.policy}", course, "dtype=float32", "reuse=false"]
    expected = calib.evaluate_policy(*alone).document()
    assert success["outcomes"] == expected["outcomes"] and success["successes"] == 1
    assert success["baseline"]["policy"]["checkpoint"] == player[0].partition("=")[2]
    row = "all 1/2 50%"
    assert row in printed and row in page_text(result)
    assert f'href="./{result.files["episodes"].name}"' in result.files["report"].read_text()

    again = calib.quantize_policy(*player, "output_dir=out", "holdout_frames=2")
    assert row in page_text(again) and again.files["episodes"].is_file()
    other = calib.quantize_policy(*player, "output_dir=out", "table=F16", "overwrite=true")
    assert other.quality["success"] is None and not list(Path("out").glob("*_evaluation.*"))


def test_a_simulator_that_does_not_fit_is_refused_before_any_work(job, course):
    with pytest.raises(CalibError, match="simulator's cameras are"):
        calib.quantize_policy(*job, course, "cache_dir=cache")
    assert not list(Path().iterdir())


def test_a_sweep_ends_with_a_table_and_a_plot(player, course, capsys):
    main(["quantize", "-m", *player, course, "bits=4,8", "hydra.sweep.dir=s"])
    header, *rows = (line.split() for line in capsys.readouterr().out.splitlines()[-3:])
    assert header[4:-1] == [
        "bits_per_weight",
        "latency_ms",
        "relative_action_error",
        "success_rate",
        "lost",
        "gained",
    ]
    errors = [float(row[-5]) for row in rows]
    assert [row[1] for row in rows] == ["bits=4", "bits=8"] and errors[0] > 5 * errors[1]
    for cost in ("size", "latency"):
        assert Image.open(f"s/{cost}_against_error.png").width > 1000  # Two panels.
    main(["inspect", "s"])
    assert "relative_action_error" in capsys.readouterr().out


def test_the_jobs_of_a_sweep_keep_their_own_reports_of_one_policy(job):
    main(["quantize", "-m", *job, "method=plain", "holdout_frames=2,4", "hydra.sweep.dir=s"])
    rows = json.loads(Path("s/comparison.json").read_text())["jobs"]
    files = [next(Path(row["result"]).parent.glob("*_quality.json")) for row in rows]
    reports = [json.loads(file.read_text()) for file in files]
    assert [report["holdout"]["frames"] for report in reports] == [2, 4]
    assert reports[0]["recipe"] == reports[1]["recipe"]


def test_a_budget_is_shown_as_a_picture_and_as_a_recipe_that_gives_it_again(job, capsys):
    plan = calib.quantize_policy(*job, "size=0.2MB", "dry_run=true")
    assert "with size=0.2MB" in capsys.readouterr().out and plan.quality["allocation"] is None
    result = calib.quantize_policy(*job, "bits=4", "method=action")
    assert "with bits=4 and" in capsys.readouterr().out
    cells = re.findall(r'title="(\S+): (\w+)"[^>]*>([\d.]+)<', result.files["report"].read_text())
    allocation = {item["tensor"]: item for item in result.quality["allocation"]}
    assert sorted(cell[0] for cell in cells) == sorted(allocation)
    for tensor, kind, bits in cells:
        assert kind == (allocation[tensor]["type"] or "kept")
        assert float(bits) == pytest.approx(allocation[tensor]["bits"], rel=0.05)
    assert len({kind for _, kind, _ in cells}) > 2
    again = calib.quantize_policy(*job, "holdout_frames=0", recipe=result.files["recipe"])
    assert f"with recipe={result.files['recipe']}" in page_text(again)
    assert again.quality["bits_per_weight"] == result.quality["bits_per_weight"]


def test_the_picture_has_a_cell_for_every_matrix():
    def item(block, matrix=".fc.weight", part="vision"):
        return {"tensor": block + matrix, "part": part, "block": block, "cost": 0.1}

    towers = [item(f"{tower}.vit.blocks.{n}") for tower in "ab" for n in (9, 10)]
    loose = [item(f"{tower}.proj") for tower in "ab"]
    table = {"tensor": "lm.embed.weight", "part": "table", "block": None, "cost": None}
    allocation = [*towers, item("b.vit.blocks.10", ".attn.q.weight"), *loose, table]
    found = grids(allocation)
    assert [(grid.stack, grid.blocks, list(grid.matrices)) for grid in found[:2]] == [
        ("a.vit.blocks", ["9", "10"], ["fc"]),
        ("b.vit.blocks", ["9", "10"], ["fc", "attn.q"]),
    ]
    cells = [cell for grid in found for row in grid.matrices.values() for cell in row.values()]
    assert cells == allocation and found[1].costs == {"9": 0.1, "10": 0.2}

"""`--help` explains every key, beside the value that a job would get."""

import re

import pytest
import yaml

from calib import CalibError
from calib.cli.composition import GROUPS, compose, options_of, plain
from calib.cli.help import help_text
from calib.cli.quantize import COMMAND as QUANTIZE
from calib.contracts.model import PolicyOptions
from tests.support.running import ROOT

APPS = [file.stem for file in (ROOT / "conf").glob("*.yaml") if "$CONFIG" in file.read_text()]
EXAMPLES = sorted(ROOT.glob("examples/*/*/conf"))
OPTIONS = [(group, name, None) for group in GROUPS for name in options_of(group)]
OPTIONS += [(f.parent.name, f.stem, conf) for conf in EXAMPLES for f in conf.glob("*/*.yaml")]


def keys_in(text):
    return re.split(r"(?m)^Keys \(.*\n", text)[1].strip()


def unexplained(app, overrides=(), folder=None):
    lines = keys_in(help_text(app, overrides, folder)).splitlines()
    return [line for line in lines if not re.search(r"^(\w+:)?$| # \S", line)]


@pytest.mark.parametrize("app", APPS)
def test_every_key_of_a_command_is_explained_with_its_true_default(app):
    assert len(APPS) >= 3 and unexplained(app) == []
    shown = yaml.safe_load(keys_in(help_text(app, [], None)))
    true = plain(compose(app, []), complete=False)
    models = shown.pop("model"), true.pop("model")
    assert shown == true and models[0].items() <= models[1].items()


def test_a_familys_keys_are_shown_only_for_that_family():
    auto, openvla = (help_text("quantize", [f"model={name}"], None) for name in ("auto", "openvla"))
    assert "checkpoint:" in auto and "unnorm_key" not in auto and "model=FAMILY" in auto
    assert "unnorm_key" in openvla and "embodiment" not in openvla


def test_without_a_family_it_shows_the_keys_that_all_share():
    shown = yaml.safe_load(keys_in(help_text("serve", [], None)))["model"]
    assert shown.keys() == {"plugin", "checkpoint", *PolicyOptions.model_fields}


@pytest.mark.parametrize("app", APPS)
def test_a_command_offers_the_models_that_it_takes(app):
    offered = re.search(r"(?m)^model: ([\w, ]+)$", help_text(app, [], None))[1].split(", ")
    only_for_sets = set() if app == "config" else {"bc_lang", "video_clip"}
    assert set(offered) == options_of("model").keys() - only_for_sets
    for name in only_for_sets:
        with pytest.raises(CalibError, match=f"model={name} only makes sets"):
            compose(app, [f"model={name}"])


def test_a_terminal_gets_the_same_keys_within_its_width(monkeypatch):
    piped = keys_in(help_text("quantize", [], None))
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    wrapped = keys_in(help_text("quantize", [], None))
    assert max(map(len, wrapped.splitlines())) <= 80 < max(map(len, piped.splitlines()))
    assert wrapped.replace("#", "").split() == piped.replace("#", "").split()


@pytest.mark.parametrize(
    ("keys", "frames", "part"),
    [([], 64, "calibration"), (["bits=3"], 128, "calibration"), (["holdout_frames=0"], 64, "all")],
)
def test_quantize_shows_the_frames_and_the_part_that_it_takes(keys, frames, part, capsys):
    QUANTIZE.main([*keys, "--help"])
    sampler = yaml.safe_load(keys_in(capsys.readouterr().out))["sampler"]
    assert (sampler["frames"], sampler["part"]) == (frames, part)


@pytest.mark.parametrize(("group", "name", "folder"), OPTIONS)
def test_every_key_of_an_option_is_explained(group, name, folder):
    app = next(
        app for app in ("config", *APPS) if f"- {group}:" in (ROOT / f"conf/{app}.yaml").read_text()
    )
    assert unexplained(app, [f"{group}={name}"], folder) == []


def test_comments_are_inherited_and_a_hash_in_a_value_is_none(tmp_path):
    (tmp_path / "dataset").mkdir()
    text = "defaults: [auto]\npath: 'a # b'\nfps: 5 # of our arm\nextra: [1,\n  2]\n"
    (tmp_path / "dataset/mine.yaml").write_text(text)
    shown = help_text("config", ["dataset=mine"], tmp_path)
    assert re.search(r"path: 'a # b' +# a folder", shown) and re.search(r"5 +# of our arm", shown)
    assert unexplained("config", ["dataset=mine"], tmp_path) == ["  extra: [1, 2]"]


def test_the_groups_come_in_the_order_in_which_a_user_chooses_them():
    groups = re.findall(r"(?m)^(\w+): +#", keys_in(help_text("config", [], None)))
    assert groups == ["model", "dataset", "sampler", "format", "executor", "wandb"]

"""Groups, options, help and errors, through the real command line."""

import re
import shlex
import sys
import tomllib

import hydra
import pytest
from packaging.requirements import Requirement

import calib
from calib import CalibError
from calib.base import registry
from calib.base.errors import install_command
from calib.base.terminal import printable
from calib.cli.composition import compose_request, options_of
from calib.cli.request import read_settings
from tests.support import datasets
from tests.support.running import ROOT, contents, install, run


def imported_by(*arguments):
    stderr = run(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    return {line.split("|")[-1].strip() for line in stderr.splitlines()}


@pytest.mark.parametrize("arguments", [["--help"], ["list"], ["quantize", "--help"]])
def test_help_and_list_import_neither_torch_nor_wandb(arguments):
    modules = imported_by(*arguments)
    assert "hydra" in modules and not modules & {"torch", "wandb"}


def test_targets_and_reading_need_no_torch(openvla_job):
    assert not imported_by(*openvla_job, "targets_only=true", "output_dir=out") & {"torch", "wandb"}
    assert "torch" not in imported_by("inspect", "out")


def test_every_yaml_composes_and_lists_all_its_plugins_options():
    files = [
        (group, name) for group in (*registry.GROUPS, "experiment") for name in options_of(group)
    ]
    assert len(files) >= 40
    for group, name in files:
        assert options_of(group)[name]
        request = compose_request("config", [f"{group}={name}"])
        values = request.config
        if name != "mixture":
            read_settings(request)
        if group != "experiment" and values[group]["plugin"] not in ("auto", "mixture"):
            _, options = registry.parse(group, values[group])
            assert set(type(options).model_fields) == set(values[group]) - {"plugin"}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.chunck=3", "Did you mean 'model.chunk'"),
        ("+model.chunck=3", "Did you mean 'model.chunk'"),
        ("frames=3", "Did you mean 'sampler.frames'"),
        ("modle.chunk=3", "Did you mean 'model.chunk'"),
        ("sed=3", "Did you mean 'seed'"),
        ("+wandb.mod=offline", "Did you mean 'wandb.mode'"),
        ("sampler=stratifed", "Did you mean 'stratified'"),
        ("sampler.episodes=0", "sampler.episodes=0 is not valid"),
        ("sampler.frames_per_episode=0", "at least 1, or -1 for all"),
        ("batch_size=0", "batch_size=0 is not valid"),
        ("dtype=float16", "'bfloat16' or 'float32'"),
        ("device=tpu9", "device=tpu9 cannot be used"),
        ("name=../up", "no slash"),
        ("seed=1,2", "Add -m"),
        ("dataset.path=/no/such/place", "/no/such/place does not exist"),
        ("model.checkpoint=/no/such/place", "/no/such/place does not exist"),
        ("dataset.convention=libro", "Did you mean 'libero'"),
        ("dataset.cameras=[imge]", "no camera 'imge'"),
        ("dataset.split=val", "no split 'val'"),
        ("model.num_images=3", "model.num_images"),
        ("dataset.state=action", "do not fit its 7 proprio"),
    ],
)
def test_a_mistake_is_explained_and_leaves_nothing(override, message, collect, tmp_path):
    with pytest.raises(CalibError, match=re.escape(message)):
        collect(override)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model=openvla", "model.chunck=3"], "Did you mean 'model.chunk'?"),
        (["-m", "model=openvla", "model.chunck=3,4"], "Did you mean 'model.chunk'?"),
        (["-m", "sampler=window,uniform", "sampler.stride=2"], "Not every sampler has the key"),
        (["dataset=/data/mine"], "dataset=auto dataset.path=PATH"),
        (["model=opnvla"], "Did you mean 'openvla'?"),
        (["inspct"], "Did you mean 'inspect'?"),
        (["quantize", "typ=Q4_0"], "Did you mean 'type'?"),
        (["verify", "nowhere"], "nowhere does not exist"),
        (["seed=("], "Cannot read"),
        (["quantize", "my_set"], "set=SET"),
        (["--dry_run"], "KEY=VALUE"),
        (["--output_path", "out/"], "out/calib.bin"),
    ],
)
def test_the_command_line_gives_one_line(arguments, message):
    (line,) = run(*arguments, status=1).stderr.splitlines()
    assert line.startswith("error: ") and message in line


@pytest.mark.parametrize(
    "folder", ["my data", "lr=1,b=(2)", "données 寿司", "it's", "1e5", "a${b}[c]"]
)
def test_awkward_paths_need_no_quoting_and_the_recorded_command_reproduces(
    folder, openvla_job, tmp_path
):
    path = datasets.rlds(tmp_path / folder).name
    first = calib.collect(
        *openvla_job[:3], f"dataset.path={path}", f"output_dir={path}/out", "targets_only=true"
    )
    assert first.path == tmp_path / folder / "out"
    again = calib.collect(*shlex.split(first.provenance["command"])[3:], "output_dir=again")
    assert contents(first.path) == contents(again.path)


def test_a_tilde_is_the_home_folder(openvla_job, tmp_path):
    datasets.rlds(tmp_path / "home/data")
    job = [*openvla_job[:3], "dataset.path=~/data", "output_dir=~/set", "targets_only=true"]
    run(*job, env={"HOME": str(tmp_path / "home")})
    assert len(calib.load(tmp_path / "home/set")) == 30


def test_a_users_config_extends_a_preset_but_cannot_shadow_one(openvla_job, libero, tmp_path):
    (tmp_path / "mine/dataset").mkdir(parents=True)
    file = tmp_path / "mine/dataset/my_arm.yaml"
    file.write_text(f"# Our arm\ndefaults: [rlds]\npath: {libero}\nconvention: libero\nchunk: 3\n")
    job = [
        openvla_job[0],
        openvla_job[2],
        "--config-dir",
        "mine",
        "dataset=my_arm",
        "targets_only=true",
    ]
    run(*job, "output_dir=out")
    assert calib.load("out")[0]["actions"].shape == (3, 7)
    listed = [line.split() for line in run("list", "--config-dir", "mine").stdout.splitlines()]
    assert ["dataset=my_arm", "Our", "arm"] in listed
    file.rename(file.with_name("droid.yaml"))
    assert "name of a built-in" in run(*job, status=1).stderr


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"defaults: rlds", "as a list"),
        (b"instruction: caf\xe9", "UTF-8"),
        (b"fps: 3", "names no plugin"),
    ],
)
def test_a_faulty_config_file_is_explained(content, message, tmp_path):
    datasets.write(tmp_path / "mine/dataset/arm.yaml", content)
    assert message in run("--config-dir", "mine", "dataset=arm", status=1).stderr


def test_an_experiment_takes_any_sampler_and_a_file_is_no_output_folder(
    collect, openvla_job, tmp_path
):
    job = ["experiment=quantize", "sampler=uniform", "sampler.frames=7", "targets_only=true"]
    assert len(collect(*job)) == 7
    (tmp_path / "taken").touch()
    assert "A file is in the way" in run(*openvla_job, *job, "output_dir=taken", status=1).stderr


def test_collect_works_repeatedly_and_inside_another_hydra_app(collect, tmp_path):
    (tmp_path / "theirs.yaml").write_text("answer: 42")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert [len(collect("targets_only=true", f"sampler.episodes={n}")) for n in (1, 2)] == [
            5,
            10,
        ]
        assert hydra.compose("theirs").answer == 42


def test_a_third_party_package_adds_plugins_and_configs(libero, tmp_path):
    env = install(ROOT / "examples/plugin", tmp_path)
    assert (
        "model=colours" in run("list", env=env).stdout
        and "colours" in run("--help", env=env).stdout
    )
    job = [
        "model=colours",
        "sampler=last",
        "sampler.episodes=2",
        "dataset=auto",
        f"dataset.path={libero}",
    ]
    run(*job, "output_dir=out", env=env)
    samples = calib.load("out")
    assert samples.frames["step"].to_pylist() == [11, 11] and samples[0]["inputs_embeds"].shape == (
        32,
        3,
    )
    assert "Did you mean 'model.grid'" in run(*job, "+model.gird=2", env=env, status=1).stderr
    (tmp_path / "site/calib_example/sampler.py").write_text("import not_installed")
    assert "not_installed" in run(*job, env=env, status=1).stderr


def test_a_missing_extra_is_named(collect, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(CalibError, match=re.escape("Run: pip install 'ray>=2.50'")):
        collect("executor=ray")


def test_an_extra_is_installed_by_its_own_packages_and_never_by_calibs_name():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for extra in extras.keys() - {"dev"}:
        listed = [Requirement(line.split(";")[0]) for line in extras[extra]]
        assert list(map(Requirement, shlex.split(install_command(extra))[2:])) == listed


def test_printed_text_is_inert_and_holds_no_secret(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    text = printable("\x1b[2J hf_secret https://me:pw@host/file?X-Signature=abc")
    assert text == "?[2J *** https://***@host/file?***"

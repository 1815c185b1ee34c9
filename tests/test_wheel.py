"""setuptools drops an unlisted package without a word, so the wheel is compared with the tree."""

import shutil
import subprocess
import sys
import zipfile

from tests.support.running import ROOT, environment


def test_the_wheel_holds_every_file_and_runs_from_an_empty_folder(openvla_job, tmp_path):
    source, expected = tmp_path / "source", set()
    for folder, prefix in (
        ("calib", "calib"),
        ("conf", "calib/conf"),
        ("plugins", "calib/plugins"),
    ):
        shutil.copytree(
            ROOT / folder,
            source / folder,
            symlinks=True,
            ignore=shutil.ignore_patterns("__pycache__"),
        )
        files = (path for path in (source / folder).rglob("*") if path.is_file())
        expected |= {f"{prefix}/{path.relative_to(source / folder)}" for path in files}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source],
        check=True,
        capture_output=True,
    )
    with zipfile.ZipFile(next(source.glob("dist/vla_calib-*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        assert "calib/py.typed" in expected and any(
            name.endswith("LICENSE") for name in wheel.namelist()
        )
        wheel.extractall(tmp_path / "site")
    script = "import calib, sys; calib.collect(*sys.argv[1:]); print(calib.plugins.__file__)"
    env = environment({"PYTHONPATH": str(tmp_path / "site")})
    output = subprocess.check_output(
        [sys.executable, "-c", script, *openvla_job, "format=bin", "targets_only=true"],
        env=env,
        text=True,
    )
    assert output.splitlines()[-1].startswith(str(tmp_path / "site"))


def test_the_top_level_has_the_required_layout():
    for name in ("pyproject.toml", "conf", "calib", "plugins", "tests"):
        assert (ROOT / name).exists(), name
    assert (ROOT / "outputs/.gitignore").read_text().split() == ["*", "!.gitignore"]
    # A rule for the whole folder would keep that file out of every clone.
    assert not any(
        rule.strip("/") == "outputs" for rule in (ROOT / ".gitignore").read_text().split()
    )

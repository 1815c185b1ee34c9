"""A compact policy among the commands, and in W&B: the real client, against a stand-in server."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import calib
from calib import CalibError
from calib.cli.main import main
from tests.support import policies
from tests.support.observations import noise_for, observe
from tests.support.running import offline_runs, python, run
from tests.tracking.test_wandb import server

__all__ = ["server"]


def tree(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


def printed(capsys, *arguments):
    capsys.readouterr()
    main(list(map(str, arguments)))
    return capsys.readouterr().out


def test_inspect_says_what_it_was_made_from(made, tiny, capsys):
    text = " ".join(printed(capsys, "inspect", made.policy).split())
    assert "family smolvla" in text and f"original {tiny('smolvla')}," in text
    assert "method plain, on 4 frames, seed 42" in text and "problem" not in text
    about = json.loads(printed(capsys, "inspect", made.policy.parent, "--json"))
    assert about["compact"]["types"].keys() == {"Q4_0", "Q8_0"}
    assert sum(about["bytes_by_part"].values()) < about["compact"]["bytes"] < made.quality["bytes"]


def test_verify_names_every_damaged_file(made, capsys):
    folder = shutil.copytree(made.policy, Path("out/policy"))
    for place in ("out", folder, folder / "compact.json", folder / "weights-000.safetensors"):
        assert f"OK: the {len(tree(folder))} files" in printed(capsys, "verify", place)
    (folder / "base/config.json").unlink()
    weights = folder / "weights-001.safetensors"
    weights.write_bytes(weights.read_bytes()[::-1])
    with pytest.raises(SystemExit, match=r"config.json is missing.\n.*001.safetensors does not"):
        main(["verify", str(folder)])


def test_it_is_not_taken_for_a_set(made):
    with pytest.raises(CalibError, match="is a compact policy, not a set"):
        calib.quantize_policy(set=made.policy)


def test_list_shows_simulators_and_targets(capsys):
    text = " ".join(printed(capsys, "list").split())
    assert "simulator=metaworld" in text
    assert "target plugins checkpoint, llama_cpp, onnx, vla_cpp" in text


def test_a_run_holds_the_figures_the_page_and_the_policy(job):
    import wandb

    try:
        result = calib.quantize_policy(*job, "wandb.mode=offline")
    finally:
        wandb.teardown()
    (records,) = offline_runs(".")
    logged = records["history"][-1]["item"]
    assert logged["relative_action_error"] == result.quality["relative_action_error"]
    assert logged["error_by_part/vision"] == result.quality["error_by_part"]["vision"]
    assert all(key in str(logged) for key in ("error_by_task", "worst_frames", "report"))
    assert records["run"][-1]["display_name"] == result.name == "smolvla_plain_Q4_0"
    (artifact,) = (a for a in records["artifact"] if a["type"] == "model")
    assert {Path(entry["path"]) for entry in artifact["manifest"]["contents"]} == set(
        tree(result.policy)
    )


def test_it_goes_to_wandb_and_comes_back_whole(made, server):
    address = run("push", made.policy.parent, env=server.env).stdout.split()[-1]
    run("pull", address, "pulled", env=server.env)
    assert tree("pulled") == tree(made.policy)
    program = f"""
import calib
from calib.cli.main import main
main(["inspect", "{address}"])
print(calib.load_policy("{address}"))
main(["model.checkpoint={address}", "dataset=demo", "--cfg", "job"])
"""
    Path("program.py").write_text(program)
    loaded = python("program.py", env=server.env)
    assert "<Policy" in loaded.stdout and "plugin: auto" in loaded.stdout, loaded.stderr

    name = next(name for name in server.blobs if name.endswith("weights-000.safetensors"))
    server.blobs[name] = server.blobs[name][::-1]
    run("pull", address, "damaged", env=server.env, status=1)
    assert tree("damaged") == {}


def test_a_policy_in_wandb_is_evaluated_and_its_set_is_used(player, server):
    sets = calib.quantize_policy(*player).quality
    address = run("push", sets["set"]["location"], env=server.env).stdout.split()[-1]
    made = run("quantize", f"set={address}", "method=plain", env=server.env).stdout
    policy = re.search(r"Artifact: (\S+)", made)[1]
    job = [player[1], "sampler.frames=2", "wandb.mode=disabled"]
    assert "differ by" in run("evaluate", f"model.checkpoint={policy}", *job, env=server.env).stdout
    mistaken = run("evaluate", f"model.checkpoint={address}", *job, env=server.env, status=1)
    assert "is a set, not a compact policy" in mistaken.stderr


def test_evaluate_finds_the_original_only_while_it_is_unchanged(player, course, tmp_path):
    original = policies.smolvla(tmp_path / "original", ("top",), 4, 4)
    result = calib.quantize_policy(*player, f"model.checkpoint={original}", "holdout_frames=0")
    job = [f"model.checkpoint={result.policy}", course, "dtype=float32"]
    packed, unpacked = (calib.evaluate_policy(*job, unpack=unpack) for unpack in (False, True))
    assert packed.baseline.policy["checkpoint"] == str(original)
    assert packed.policy.cost.weight_bytes < 0.6 * unpacked.policy.cost.weight_bytes
    assert packed.baseline.policy == unpacked.baseline.policy

    before = calib.load_policy(result.policy)
    policies.write_statistics(original, policies.statistics(4, 9), policies.statistics(4, 9))
    assert calib.evaluate_policy(*job).baseline is None
    shutil.rmtree(original)
    assert calib.evaluate_policy(*job).baseline is None
    seen, noise = [observe(before)], [noise_for(before)]
    after = calib.load_policy(result.policy)
    assert np.array_equal(after.act_on(seen, noise), before.act_on(seen, noise))

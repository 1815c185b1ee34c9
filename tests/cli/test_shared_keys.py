"""`threads` and `model.num_steps`, through each of the four commands."""

from contextlib import closing, contextmanager
from importlib.metadata import EntryPoint
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import calib
from calib import CalibError
from calib.base import registry
from calib.base.notices import warn
from calib.cli.main import main
from calib.plugins.models.smolvla import SmolVLA
from calib.serve import server
from tests.compact.conftest import EXAMPLE, course, player
from tests.serve.robots import Robot, request
from tests.support.running import contents

__all__ = ["course", "player"]

THREADS = 3


@pytest.fixture(scope="module")
def compact(player, tmp_path_factory):
    """A compact policy that was made with three steps. Its original takes two."""
    folder = tmp_path_factory.mktemp("compact")
    return calib.quantize_policy(*player, "model.num_steps=3", output_dir=folder)


@pytest.fixture
def threads_used():
    """The numbers of threads on which modules ran. The caller must get its own number back."""
    seen, outer = set(), torch.get_num_threads()
    with torch.nn.modules.module.register_module_forward_hook(
        lambda *_: seen.add(torch.get_num_threads())
    ):
        yield seen
    assert torch.get_num_threads() == outer != THREADS


def test_a_set_is_built_on_the_threads_and_does_not_record_them(player, threads_used):
    job = [*player[:2], "sampler.frames=1"]
    samples = calib.collect(*job, threads=THREADS)
    assert threads_used == {THREADS}
    before = contents(samples.path)
    assert calib.collect(*job).path == samples.path and contents(samples.path) == before
    assert "threads" not in {*samples.provenance["config"], *samples.provenance["runtime"]}
    assert "threads" not in samples.provenance["command"]


class Counting(SmolVLA):
    """Tells on how many threads it embeds, in a warning, which a worker sends back."""

    def embedder(self, runtime):
        embed = super().embedder(runtime)
        return lambda batch: warn(f"{torch.get_num_threads()} threads") or embed(batch)


def test_rays_workers_compute_on_the_threads(player, monkeypatch, pytestconfig):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))  # A worker imports this module.
    entries = [*registry._entries(), EntryPoint("counting", f"{__name__}:Counting", "calib.models")]
    monkeypatch.setattr(registry, "_entries", lambda: entries)
    job = [
        "model=smolvla",
        "model.plugin=counting",
        *player[:2],
        "sampler.frames=1",
        "executor=ray",
    ]
    assert f"{THREADS} threads" in calib.collect(*job, threads=THREADS).provenance["warnings"]


def test_a_server_answers_on_the_threads_and_with_the_steps(compact, threads_used, monkeypatch):
    answers = []

    @contextmanager
    def answering_once(service, bound, key, listening=server.listening):
        with listening(service, bound, key) as serving:
            with closing(Robot("openpi", bound.getsockname()[1])) as robot:
                answers.append(robot.infer(request("openpi", state=[0.5] * 4)))
            yield serving

    def interrupt(seconds):
        raise KeyboardInterrupt

    monkeypatch.setattr(server, "listening", answering_once)
    monkeypatch.setattr(server, "time", SimpleNamespace(sleep=interrupt))
    job = ["serve", f"model.checkpoint={compact.policy}", "port=0", f"threads={THREADS}"]
    for steps in ("null", 3, 1):
        main([*job, f"model.num_steps={steps}"])
    as_made, three, one = answers
    assert np.array_equal(as_made, three) and not np.allclose(three, one)
    assert threads_used == {THREADS}


def test_quantize_and_evaluate_run_on_the_threads_and_keep_their_folders(
    player, course, threads_used
):
    made = calib.quantize_policy(*player, threads=THREADS)
    played = calib.evaluate_policy(player[0], course, threads=THREADS)
    assert threads_used == {THREADS}
    assert calib.quantize_policy(*player).policy == made.policy
    assert calib.evaluate_policy(player[0], course).files == played.files


@pytest.mark.parametrize("command", [[], ["quantize"], ["evaluate"], ["serve"]])
def test_no_threads_are_refused(command):
    with pytest.raises(SystemExit, match="threads=0 is not valid"):
        main([*command, "threads=0"])


def test_num_steps_leaves_a_sets_embeddings_as_they_are(player):
    usual, one = (
        calib.collect(*player[:2], "sampler.frames=1", *keys)
        for keys in ([], ["model.num_steps=1"])
    )
    assert np.array_equal(usual[0]["inputs_embeds"], one[0]["inputs_embeds"])


@pytest.mark.parametrize("model", ["auto", "smolvla"])
def test_a_compact_policy_keeps_its_steps_unless_others_are_given(compact, course, model):
    job = [f"model={model}", f"model.checkpoint={compact.policy}", course]
    as_made, changed = calib.evaluate_policy(*job), calib.evaluate_policy(*job, "model.num_steps=1")
    steps = [
        side.policy["options"]["num_steps"]
        for evaluation in (as_made, changed)
        for side in (evaluation.policy, evaluation.baseline)
    ]
    # The original always takes its checkpoint's steps, so that fewer are judged too.
    assert steps == [3, None, 1, None] and changed.warnings == []


def test_evaluate_reuses_no_answers_of_another_number_of_steps(player):
    checkpoint, data = player[0].partition("=")[2], f"dataset.path={EXAMPLE / 'dataset'}"
    job = [player[0], data, "sampler.frames=2"]
    usual = calib.evaluate_policy(*job)
    one = calib.evaluate_policy(*job, "model.num_steps=1", baseline=checkpoint)
    assert one.baseline.score == usual.policy.score != one.policy.score


def test_a_policy_that_takes_no_steps_refuses_them(collect):
    with pytest.raises(CalibError, match=r"Leave out model\.num_steps"):
        collect("model.num_steps=2")

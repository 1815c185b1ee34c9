"""OFT with FiLM or a diffusion head."""

import numpy as np
import pytest
import torch

import calib
from calib import CalibError
from calib.cli.original import translate_flags
from calib.contracts.sample import Segment
from calib.policy.recognition import describe_checkpoint
from calib.policy.weights import read_tensor
from calib.testing import check_model
from tests.support import checkpoints
from tests.support.observations import embeddings, noise_for, observe
from tests.support.targets import model_at, write

FILM = "openvla_oft_film"


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    plain = checkpoints.openvla(tmp_path_factory.mktemp("variants") / "both")
    return checkpoints.add_diffusion(checkpoints.add_film(plain))


def test_the_files_tell_the_variant_and_an_option_can_only_insist(both, tiny):
    found = [
        describe_checkpoint(str(p))["variant"] for p in (both, tiny(FILM), tiny("openvla_oft"))
    ]
    assert found == ["FiLM and diffusion", "FiLM", None]
    for path, options, message in [
        (both, {"film": False}, "is a FiLM checkpoint.*Leave out model.film=false"),
        (both, {"diffusion": False}, "is a diffusion checkpoint"),
        (both, {"layout": "autoregressive"}, "Leave out model.layout"),
        (both, {"diffusion_steps": 51}, "more than the 50"),
        (tiny(FILM), {"diffusion": True}, "has no noisy_action_projector"),
        (tiny("openvla_oft"), {"film": True}, "has no vision_backbone"),
    ]:
        with pytest.raises(CalibError, match=message):
            model_at(path, **options)


def test_a_diffusion_head_without_its_projector_is_never_embedded_as_plain(copy, set_of):
    path = checkpoints.add_diffusion(copy("openvla_oft"))
    next(path.glob("noisy*")).unlink()
    with pytest.raises(CalibError, match="only one of the two files"):
        set_of(path)


def test_the_original_flags_select_them():
    flags = "--use_film True --use_diffusion True --num_diffusion_steps_inference 5"
    wanted = {"model.film=true", "model.diffusion=true", "model.diffusion_steps=5"}
    assert wanted < set(translate_flags([*flags.split(), "--use_l1_regression", "False"]))
    assert "model.diffusion=false" in translate_flags(["--use_l1_regression", "True"])


@pytest.mark.parametrize(("rank", "factor"), [(4, 1), (32, 0.5)])
def test_lora_is_merged_by_its_rank(rank, factor, copy):
    path = checkpoints.add_film(copy("openvla_oft"), rank)
    saved, layer = (
        torch.load(next(path.glob("vision*"))),
        "vision_backbone.featurizer.patch_embed.proj",
    )
    base, a, b = (
        saved[f"{layer}.{name}.weight"].float()
        for name in ("base_layer", "lora_A.default", "lora_B.default")
    )
    merged = read_tensor(model_at(path).tensors.stored(f"film.{layer}.weight"))
    x, convolve = torch.randn(1, 3, 14, 14), torch.nn.functional.conv2d
    expected = convolve(x, base) + factor * convolve(convolve(x, a), b)
    torch.testing.assert_close(convolve(x, merged), expected, atol=1e-5, rtol=0)


@torch.no_grad()
def test_only_film_lets_the_task_change_the_image_rows(tiny):
    for name, differs in ((FILM, True), ("openvla_oft", False)):
        policy = calib.load_policy(tiny(name))
        batch = [policy.processor.inputs(observe(policy, task=task)) for task in ("push", "go on")]
        first, second = (rows[1:513] for rows in embeddings(policy, batch))
        assert np.allclose(first, second, atol=1e-5) != differs


def test_upstream_gets_films_rounded_matrices_with_nothing_added(tiny, tmp_path):
    written, file = write("checkpoint", tiny(FILM), tmp_path), "vision_backbone--1_checkpoint.pt"
    before, after = (torch.load(folder / file) for folder in (tiny(FILM), written.folder))
    assert list(after) == list(before)
    layer = "vision_backbone.featurizer.blocks.0.block.attn.qkv"
    rounded = read_tensor(written.packed[f"film.{layer}.weight"])
    assert torch.equal(after[f"{layer}.base_layer.weight"], rounded)
    assert not after[f"{layer}.lora_B.default.weight"].any()
    assert all(torch.equal(after[name], before[name]) for name in before if "patch_embed" in name)
    compact, expanded = written.policy(), calib.load_policy(written.folder)
    np.testing.assert_allclose(*(p.act_on([observe(p)]) for p in (compact, expanded)), atol=1e-4)


def test_a_set_has_the_steps_of_sampling_and_replays_to_the_policys_actions(both, libero, set_of):
    samples = set_of(both, "model.diffusion_steps=2", "sampler.frames_per_episode=5", "format=bin")
    assert {int(sample["diffusion_time"]) for sample in samples} == {0, 25}
    assert np.flatnonzero(samples[0]["segments"] == Segment.TIME).tolist() == [514]
    dataset = calib.open_dataset(libero, convention="libero")
    check_model("openvla", dataset, checkpoint=str(both), diffusion_steps=2)


def test_a_diffusion_policy_is_quantized_and_its_true_error_reported(both, libero):
    where = [f"model.checkpoint={both}", "dataset=libero_spatial", f"dataset.path={libero}"]
    quick = [
        "model.diffusion_training_steps=4",
        "model.diffusion_steps=2",
        "model.num_images=1",
        "sampler.frames=2",
        "holdout_frames=2",
    ]
    result = calib.quantize_policy(*where, *quick)
    holdout = calib.load(result.quality["holdout"]["location"])
    seen = [holdout.observation(n) for n in range(2)], [sample["noise"] for sample in holdout]
    compact, original = (
        calib.load_policy(result.policy),
        calib.load_policy(both, diffusion_training_steps=4, num_images=1),
    )
    rough, exact = (np.array(policy.act_on(*seen)) for policy in (compact, original))
    error = np.linalg.norm(rough - exact) / np.linalg.norm(exact)
    assert 0 < result.quality["relative_action_error"] == pytest.approx(error, rel=1e-3)
    first, second = (original.act_on([observe(original)], [noise_for(original, n)]) for n in (0, 1))
    assert not np.allclose(first, second, atol=1e-2)


def test_upstreams_script_is_told_the_variant(both, tmp_path):
    command = write("checkpoint", both, tmp_path, types={}).lines[0]
    assert command.endswith("SUITE --use_film True --use_diffusion True --use_l1_regression False")

"""The models that need no reference data."""

import pickle
import shutil
from copy import deepcopy

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import gelu, scaled_dot_product_attention
from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionTransformer

import calib
from calib import CalibError
from calib.base import registry
from calib.nn.attention import attention
from calib.nn.kernels import gelu_of, times_transposed, use_fast_linears
from calib.plugins.models.smolvlm import QUESTION
from calib.processing.rotations import to_matrix
from tests.support import checkpoints, datasets


def test_real_smolvlms_rows_are_what_transformers_hands_its_language_model(tmp_path):
    from transformers import (
        AutoModelForImageTextToText,
        AutoTokenizer,
        Idefics3ImageProcessorPil,
        Idefics3Processor,
    )

    steps = datasets.episode(0, 1, side=64)
    steps["observation/image"] = steps["observation/image"][:, :42]
    path = datasets.rlds(tmp_path / "data", [steps])
    samples = calib.collect("dataset=auto", f"dataset.path={path}", "dtype=float32")
    checkpoint = registry.build(
        "model", {"plugin": "smolvlm", **samples.provenance["model"]["options"]}
    )
    checkpoint.checkpoint.path("model.safetensors")
    folder = checkpoint.vocabulary.path.parent
    images = Idefics3ImageProcessorPil.from_pretrained(folder, do_image_splitting=False)
    processor = Idefics3Processor(
        images, AutoTokenizer.from_pretrained(folder), 64, checkpoint.template
    )
    question = {"type": "text", "text": QUESTION.format(task=datasets.TASKS[0])}
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "image"}, question]}
    frames = [
        Image.fromarray(calib.open_dataset(path).images(0, [0], c)[0]) for c in datasets.CAMERAS
    ]
    inputs = processor(
        text=processor.apply_chat_template([turn], add_generation_prompt=True),
        images=[frames],
        return_tensors="pt",
    )
    model, handed = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32), []
    model.model.text_model.register_forward_pre_hook(
        lambda _, __, kw: handed.append(kw["inputs_embeds"]), with_kwargs=True
    )
    generated = model.generate(**inputs, max_new_tokens=7, min_new_tokens=7, do_sample=False)
    assert samples[0]["input_ids"].tolist() == inputs["input_ids"][0].tolist()
    assert (
        np.linalg.norm(samples[0]["inputs_embeds"] - handed[0][0].numpy()) < 1e-5 * handed[0].norm()
    )
    answer = checkpoint.language_model().answered(samples)[0]["answer_ids"].tolist()
    assert answer[:3] == generated[0, -7:-4].tolist()


def test_the_language_model_continues_a_prompt_as_a_full_pass_would(
    collect_smolvlm, libero, tiny_smolvlm
):
    model = registry.build(
        "model", {"plugin": "smolvlm", "checkpoint": str(tiny_smolvlm)}
    ).language_model()
    answered = model.answered(collect_smolvlm(libero, "sampler.frames_per_episode=1"))
    for sample, prediction in zip(answered, model.predict(answered), strict=True):
        assert prediction.logits.argmax(1)[:7].tolist() == sample["answer_ids"].tolist()


def test_an_instruction_cannot_add_image_rows(collect_smolvlm, tmp_path):
    with pytest.raises(CalibError, match="Remove <image> from the instruction"):
        collect_smolvlm(datasets.rlds(tmp_path / "data", [datasets.episode(0, task="see <image>")]))


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("vision_backbone--9_checkpoint.pt", "more than tensors"),
        ("noisy_action_projector--9_checkpoint.pt", "only one of the two files of a diffusion"),
        ("proprio_projector--9_checkpoint.pt", "several of one module"),
        ("proprio_projector--1_checkpoint.pt", "more than tensors"),
        ("model-00001-of-00002.safetensors", "model-00001-of-00002.safetensors"),
    ],
)
def test_openvla_checkpoints_that_are_refused(file, message, collect, tiny_openvla, tmp_path):
    (shutil.copytree(tiny_openvla, tmp_path / "model") / file).write_bytes(pickle.dumps(print, 2))
    with pytest.raises(CalibError, match=message):
        collect("model.checkpoint=model")


def test_openvla_loads_only_what_it_uses(collect, monkeypatch):
    from calib.files.arrays import StoredArray

    loaded, read = [], StoredArray.read
    monkeypatch.setattr(StoredArray, "read", lambda self: loaded.append(self) or read(self))
    samples = collect("sampler.episodes=1")
    checkpoint = registry.build(
        "model", {"plugin": "openvla", "checkpoint": samples.metadata["model"]}
    ).checkpoint
    names = [name for name in checkpoint.weight_map if checkpoint.tensor(name) in loaded]
    assert names and not any("blocks.1" in name or "language_model" in name for name in names)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("fuses", [False, True])
def test_the_fast_kernels_agree_with_the_plain_ones(fuses, dtype, tolerance, monkeypatch):
    monkeypatch.setattr("calib.nn.kernels.has_avx512", lambda: fuses)
    torch.manual_seed(0)
    x, plain = torch.randn(2, 4, 50, 192).to(dtype), torch.nn.Linear(192, 200, dtype=dtype)
    weight = plain.requires_grad_(False).weight
    use_fast_linears(swapped := torch.nn.Sequential(deepcopy(plain)))
    (fast,) = swapped
    assert type(fast) is not torch.nn.Linear
    pairs = [
        *(
            [gelu_of(layer, 4 * x, kind), gelu(plain(4 * x), approximate=kind)]
            for layer in (fast, plain)
            for kind in ("none", "tanh")
        ),
        [times_transposed(x[0, 0], weight), x[0, 0] @ weight.T],
    ]
    assert all((fast - plain).norm() < tolerance * plain.norm() for fast, plain in pairs)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 1e-2), (torch.float32, 1e-5)])
@pytest.mark.parametrize("tokens", [50, 800])
def test_attention_agrees_with_the_plain_one(tokens, dtype, tolerance, monkeypatch):
    monkeypatch.setattr("calib.nn.attention._is_fused_kernel_slow", lambda: True)
    monkeypatch.setattr("calib.nn.attention._SCORES_AT_ONCE", 300 * 800)  # The last piece is short.
    torch.manual_seed(0)
    heads = torch.randn(2, tokens, 3, 4, 64).to(dtype).permute(2, 0, 3, 1, 4)
    plain, found = scaled_dot_product_attention(*heads.float()), attention(*heads)
    assert found.dtype == dtype and (found - plain).norm() < tolerance * plain.norm()
    assert torch.equal(attention(*heads[:, 1:]), found[1:])  # The batch changes no byte.


def test_the_smol_tower_heeds_a_users_mask_and_activation(tiny_smolvlm):
    tower = calib.load_policy(tiny_smolvlm, device="cpu").network.tower
    plain = Idefics3VisionTransformer(deepcopy(tower.config)).eval()
    plain.set_attn_implementation("sdpa")
    plain.load_state_dict(tower.state_dict())
    for one in (tower, plain):
        one.encoder.layers[0].mlp.activation_fn = torch.nn.Tanh()
    side = tower.config.image_size
    pixels, mask = torch.randn(1, 3, side, side), torch.ones(1, *[side // tower.patch_size] * 2)
    mask[:, -1] = 0
    ours, theirs = (one(pixels, mask.bool()).last_hidden_state for one in (tower, plain))
    torch.testing.assert_close(ours, theirs)


def test_the_three_kinds_of_rotation_agree():
    quarter = [[0, -1, 0], [1, 0, 0], [0, 0, 1]]
    for values, kind in (
        ([0, 0, np.pi / 2], "euler"),
        ([0, 0, np.pi / 2], "axis_angle"),
        ([0, 0, -2, -2], "quaternion"),
    ):
        assert np.allclose(to_matrix(values, kind), quarter)


def test_clips_need_no_instruction_and_draw_cameras_by_seed(tmp_path):
    path = datasets.rlds(tmp_path / "data", [datasets.episode(0, 30, task="")])
    job = [
        "model=video_clip",
        "dataset=libero_spatial",
        f"dataset.path={path}",
        "model.size=[8,12]",
        "dataset.fps=10",
    ]
    samples = calib.collect(*job, "model.camera=random", "sampler.interval=2", "sampler.length=3")
    assert {int(sample["camera"]) for sample in samples} == {0, 1} and samples[0]["fps"] == 5
    assert [datasets.step_shown(frame) for frame in samples[4]["video"].transpose(1, 2, 3, 0)] == [
        4,
        6,
        8,
    ]
    with pytest.raises(CalibError, match=r"not a token sequence.*safetensors"):
        calib.collect(*job, "format=bin")


def test_a_stored_text_embedding_is_read_or_missed(tmp_path):
    root = datasets.irasim(tmp_path / "bridge", datasets.episodes(1))
    job = [
        "model=video_clip",
        "dataset=irasim",
        f"dataset.path={root}",
        "model.text_embedding=true",
    ]
    with pytest.raises(CalibError, match=r"0\.pickle: it is missing"):
        calib.collect(*job)
    for value in (1, 2):
        embedding = np.full((5, 1024), value, np.float16)
        (root / "annotation/train/0.pickle").write_bytes(pickle.dumps([embedding]))
        assert np.array_equal(calib.collect(*job)[0]["text_embedding"], embedding)


def test_bc_lang_embeds_the_goal_with_either_layout_of_clip(tmp_path):
    model, root = (
        checkpoints.clip(tmp_path / "clip"),
        datasets.rlbench(tmp_path / "demos", datasets.episodes(1)),
    )
    job = ["model=bc_lang", "dataset=rlbench", f"dataset.path={root}"]
    for layout in ("transformers", "open_clip"):
        sample = calib.collect(*job, f"model.text_encoder={tmp_path}/clip/{layout}")[-1]
        expected = model(torch.tensor(sample["lang_goal_ids"])[None]).text_embeds[0].detach()
        np.testing.assert_allclose(sample["lang_goal_emb"], expected, atol=1e-5)
    assert [
        datasets.step_shown(sample[key].transpose(1, 2, 0))
        for key in ("front_rgb", "final_front_rgb")
    ] == [6, 11]
    with pytest.raises(CalibError, match="sampler=keyframe"):
        calib.collect(*job, "model.text_encoder=null", "sampler=stratified")

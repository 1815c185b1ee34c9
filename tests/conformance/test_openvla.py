"""Against the original script and OpenVLA-OFT's own stack."""

import gguf
import numpy as np
import pytest
import torch

import calib
from calib.base import registry
from calib.base.runtime import Runtime
from calib.contracts.model import Inputs, Moment
from calib.contracts.sample import Segment, attention_allowed
from calib.contracts.sampler import Pick
from calib.files.arrays import widened
from calib.files.checkpoint import Checkpoint
from calib.plugins.formats.bin import append_frames, write_index
from calib.plugins.models.openvla import pictures
from calib.plugins.models.openvla.layers import Tower
from calib.plugins.models.openvla.processor import prompt_ids
from calib.policy.weights import load
from calib.processing.text import Vocabulary
from calib.quantize.language.export import export_gguf
from tests.conformance.reference import OPENVLA, assert_close, read, relative_error
from tests.support.llama import llama_from_gguf, tokenize
from tests.support.running import run

GOLDEN = OPENVLA / "golden"
SMALL_FILES = OPENVLA / "manifest/checkpoint"
LIBERO = ["model=openvla", "dataset=libero_spatial", f"dataset.path={OPENVLA}/rlds"]
EVERY_FRAME = ["sampler.episodes=-1", "sampler.frames_per_episode=-1"]
TOLERANCES = {"float32": 2e-4, "bfloat16": 2e-2}


@pytest.fixture(scope="module")
def dataset():
    return calib.open_dataset(OPENVLA / "rlds", convention="libero")


def assert_targets(samples, golden):
    assert len(samples) == len(golden["targets"])
    assert np.array_equal(np.load(samples.place.file("_targets.npy")), golden["targets"])
    assert np.array_equal(np.load(samples.place.file("_oft_targets.npy")), golden["oft_targets"])
    assert samples.frames["step"].to_pylist() == golden["rows"][:, 2].tolist()
    for index, sample in enumerate(samples):
        assert np.array_equal(
            sample["input_ids"], golden["input_ids"][index, : golden["lengths"][index]]
        )
        if samples.provenance["model"]["layout"]["proprio"]:
            assert np.array_equal(sample["proprio"], golden["proprio"][index].ravel())


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("dataset_stats", ["model.statistics=dataset"]),
        ("checkpoint_stats", []),
        ("chunk1", ["model.statistics=dataset", "model.chunk=1"]),
    ],
)
def test_ids_targets_and_proprio_are_exact(name, overrides, full_checkpoint):
    job = [*LIBERO, *EVERY_FRAME, f"model.checkpoint={full_checkpoint}", "targets_only=true"]
    assert_targets(calib.collect(*job, *overrides), np.load(GOLDEN / f"all_frames_{name}.npz"))


@pytest.mark.parametrize(
    ("preset", "name"),
    [
        ("bridge_orig", "bridge_orig"),
        ("fractal", "fractal20220817_data"),
        ("droid", "droid"),
        ("aloha", "aloha1_put_X_into_pot_300_demos"),
    ],
)
@pytest.mark.parametrize("proprio", ["false", "true"])
def test_open_x_presets_are_exact(preset, name, proprio, full_checkpoint):
    checkpoint = full_checkpoint if proprio == "true" else SMALL_FILES  # These have no weights.
    samples = calib.collect(
        *("model=openvla", f"model.checkpoint={checkpoint}", "targets_only=true", *EVERY_FRAME),
        *(f"dataset={preset}", f"dataset.path={OPENVLA}/rlds_other"),
        *("model.statistics=dataset", "model.num_images=1", f"model.proprio={proprio}"),
    )
    assert_targets(samples, np.load(GOLDEN / f"other/{name}.npz"))


def test_awkward_prompts():
    vocabulary = Vocabulary(Checkpoint(str(SMALL_FILES)))
    for case in read(GOLDEN / "prompts.json"):
        assert prompt_ids(vocabulary, case["instruction"]).tolist() == case["prompt_ids"]


@pytest.mark.parametrize("number", range(3))
def test_pixels_are_tensorflows(dataset, number):
    golden = np.load(GOLDEN / f"frame_{number}.npz")
    shard, record, step = golden["row"]
    frames = [dataset.images(3 * shard + record, [step], camera)[0] for camera in dataset.cameras]
    assert np.array_equal(frames[0], golden["decoded_primary"])
    # The reference's own bound for a float32 resize: one level, in a few values per million.
    off = np.abs(np.array([pictures.resize(frame) for frame in frames], int) - golden["resized"])
    assert off.max() <= 1 and off.mean() <= 6e-6
    if number == 0:
        assert np.array_equal(
            pictures.center_crop(golden["resized"][0]), golden["center_cropped_primary"]
        )


@pytest.fixture(scope="module")
def towers():
    """They are most of the suite's time, so each is loaded once for each type, and sees each
    picture once."""
    loaded, known, forward = {}, {}, Tower.forward

    def once_for_each_picture(self, pixels):
        keys = [(self, picture.float().numpy().tobytes()) for picture in pixels]
        if new := [number for number, key in enumerate(keys) if key not in known]:
            known.update(zip([keys[n] for n in new], forward(self, pixels[new]), strict=True))
        return torch.stack([known[key] for key in keys])

    def tower(network, runtime, **options):
        for path in (network.paths["dino"], network.paths["siglip"]):
            network.set_submodule(
                path, loaded.setdefault((path, runtime.dtype), network.get_submodule(path))
            )
        return load(network, runtime, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("calib.policy.weights.load", tower)
        patch.setattr(Tower, "forward", once_for_each_picture)
        yield


def embed(checkpoint, dataset, rows, dtype, **options):
    model = registry.build("model", {"plugin": "openvla", "checkpoint": str(checkpoint), **options})
    feed, batch = model.feed(dataset), []
    for shard, record, step in rows:
        episode = int(3 * shard + record)
        moment = Moment(Pick(episode, (int(step),)), dataset.trajectory(episode), 0)
        frames = [dataset.images(episode, [step], camera)[0] for camera, _ in feed.views(moment)]
        batch.append(Inputs(feed.prepare(moment), [feed.picture(frame) for frame in frames]))
    with torch.inference_mode():
        added = model.embedder(Runtime("cpu", dtype))(batch)
    return [
        i.sample | {"inputs_embeds": widened(a["inputs_embeds"])}
        for i, a in zip(batch, added, strict=True)
    ]


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    ("key", "options"),
    [
        ("embeddings_proprio", {}),
        ("embeddings_one_image", {"num_images": 1, "proprio": False}),
        ("plain_embeddings", {"num_images": 1, "layout": "autoregressive"}),
    ],
)
def test_embeddings_of_each_layout(full_checkpoint, towers, dataset, dtype, key, options):
    goldens = [np.load(GOLDEN / f"frame_{number}.npz") for number in (0, 2)]
    samples = embed(
        full_checkpoint, dataset, [golden["row"] for golden in goldens], dtype, **options
    )
    for sample, golden in zip(samples, goldens, strict=True):
        for kind in np.unique(sample["segments"]):
            found, expected = (
                a[sample["segments"] == kind] for a in (sample["inputs_embeds"], golden[key])
            )
            if kind in (Segment.TEXT, Segment.ACTION):
                assert np.array_equal(found, expected)
            else:
                assert relative_error(found, expected) < TOLERANCES[dtype]


@pytest.mark.parametrize(("number", "proprio"), [(0, True), (1, True), (2, True), (0, False)])
def test_acting_gives_ofts_final_actions(full_checkpoint, towers, dataset, number, proprio):
    golden = np.load(GOLDEN / f"frame_{number}.npz")
    shard, record, step = golden["row"].tolist()
    episode = 3 * shard + record
    policy = calib.load_policy(full_checkpoint, center_crop=False, proprio=proprio)
    frames = (dataset.images(episode, [step], camera)[0] for camera in dataset.cameras)
    signals = dataset.signals(episode)
    actions = policy.act(
        dict(zip(policy.cameras, frames, strict=True)), signals.state[step], signals.task[step]
    )
    scale, offset = policy.processor.action.units(7)
    without = golden["actions_no_proprio"] * scale + offset
    assert_close(actions, golden["actions_unnormalised"] if proprio else without, 1e-4)


@pytest.mark.parametrize(("dtype", "count"), [("float32", 2), ("bfloat16", 4)])
def test_the_original_scripts_own_output(full_checkpoint, towers, dataset, dtype, count):
    original = calib.load(GOLDEN / "float32/calib.bin")
    rows = [tuple(row.values()) for row in read(GOLDEN / "float32/rows.json")][-count:]
    samples = embed(full_checkpoint, dataset, rows, dtype, proprio=False, statistics="dataset")
    for sample, expected in zip(samples, original[-count:], strict=True):
        assert (
            relative_error(sample["inputs_embeds"], expected["inputs_embeds"]) < TOLERANCES[dtype]
        )
        assert np.array_equal(sample["targets"], expected["targets"])


def test_the_bin_layout_is_the_originals_to_the_byte(tmp_path):
    frames = [sample["inputs_embeds"] for sample in calib.load(GOLDEN / "float32")]
    append_frames(tmp_path / "a.bin", 10, frames[:3])
    append_frames(tmp_path / "a.bin", 10, frames[3:])
    write_index(tmp_path / "a.bin", [len(frame) for frame in frames], frames[0].shape[1])
    assert (tmp_path / "a.bin").read_bytes() == (GOLDEN / "float32/calib.bin").read_bytes()


def test_only_the_first_shard_of_openvla_7b_is_needed(full_checkpoint):
    files = read(OPENVLA / "real_openvla_7b/model.safetensors.index.json")["weight_map"]
    options = {"plugin": "openvla", "checkpoint": str(full_checkpoint), "proprio": False}
    needed = registry.build("model", options).network("embed").state_dict()
    assert {files[name] for name in needed} == {"model-00001-of-00003.safetensors"}


@pytest.fixture(scope="module")
def stored(full_checkpoint, towers, tmp_path_factory):
    """A set of the first golden frame alone, in float32."""
    golden = np.load(GOLDEN / "frame_0.npz")
    shard, record, step = golden["row"].tolist()
    folder = tmp_path_factory.mktemp("stored")
    job = [*LIBERO, f"model.checkpoint={full_checkpoint}", f"output_dir={folder}", "dtype=float32"]
    with pytest.MonkeyPatch.context() as patch:
        plan = [[Pick(3 * shard + record, (step,))]]
        patch.setattr(registry.find("sampler", "stratified"), "plan", lambda *_: plan)
        return calib.collect(*job), golden


@pytest.mark.parametrize("format_name", ["bin", "safetensors"])
def test_a_stored_sample_gives_ofts_hidden_states_and_actions(stored, full_checkpoint, format_name):
    samples, golden = stored
    run("convert", samples.path, "copy", "--format", format_name)
    model = registry.build("model", {"plugin": "openvla", "checkpoint": str(full_checkpoint)})
    (prediction,) = model.language_model().predict(calib.load("copy"))
    assert relative_error(prediction.hidden[-58:], golden["hidden_last58"]) < 2e-4
    assert_close(prediction.actions, golden["actions_unnormalised"], 1e-4)


def test_the_export_read_by_its_own_metadata(full_checkpoint, llama_cpp, tmp_path):
    golden = np.load(GOLDEN / "frame_1.npz")
    model = registry.build("model", {"plugin": "openvla", "checkpoint": str(full_checkpoint)})
    export_gguf(model.language_model(), tmp_path / "model.gguf")
    rows = golden["embeddings_proprio"]
    hidden = llama_from_gguf(tmp_path / "model.gguf", rows, attention_allowed(np.ones(len(rows))))
    assert relative_error(hidden[-58:], golden["hidden_last58"]) < 1e-5
    for case in read(GOLDEN / "prompts.json")[:6]:
        prompt = f"In: What action should the robot take to {case['instruction'].lower()}?\nOut: "
        assert tokenize(llama_cpp, tmp_path / "model.gguf", prompt) == case["prompt_ids"]


def test_quantizing_reports_action_error_through_the_real_head(
    stored, full_checkpoint, llama_cpp, tmp_path
):
    holdout, _ = stored
    other = f"sampler.only_episodes=[{int(holdout.frames['episode'][0].as_py() == 0)}]"
    keys = [f"model.checkpoint={full_checkpoint}", "dtype=float32", "sampler.frames=1", other]
    sets = [f"set={calib.collect(*LIBERO, *keys).path}", f"holdout={holdout.path}"]
    result = run(
        "quantize", *sets, f"llama_cpp={llama_cpp}", "name=q", "output_dir=out", "method=plain"
    )
    quality = read(tmp_path / "out/q_quality.json")
    assert 0 < quality["action_error"] < 0.2 and quality["kl"] is None
    assert "not causal" in result.stdout
    assert gguf.GGUFReader(tmp_path / "out/q.gguf").fields["llama.block_count"].contents() == 2

"""The guide's own code, taken from the page, and the example that it describes."""

import re
from pathlib import Path

import numpy as np
import torch

import calib
from calib.cli.main import main
from tests.support import authoring, datasets
from tests.support.pages import arguments_of, blocks
from tests.support.running import ROOT

PAGE = "docs/plugins.md"


def test_the_page_quotes_the_examples_files():
    quoted = re.findall(r"(?ms)^`(\S+)`\n\n```\w+\n(.*?)^```", (ROOT / PAGE).read_text("utf-8"))
    assert len(quoted) == 3
    for name, text in quoted:
        lines = iter((authoring.EXAMPLE / name).read_text("utf-8").splitlines())
        assert all(line in lines for line in text.splitlines()), name


def test_its_commands(package, recording, capsys):
    listing, building = arguments_of("calib", PAGE)
    main(listing)
    assert "One NumPy archive for each sample." in capsys.readouterr().out
    main(building)
    (folder,) = Path("outputs").glob("colours_*")
    main(["verify", str(folder)])
    samples = calib.load(folder)
    assert samples.provenance["warnings"] == []
    assert samples.frames["step"].to_pylist() == [3, 3, 3]
    means = authoring.frame_of(2, 3).reshape(4, 4, 4, 6, 3).mean((1, 3)).reshape(16, 3)
    np.testing.assert_allclose(samples[2]["inputs_embeds"] * 255, means, atol=1)


def test_its_table(package, tmp_path):
    datasets.write(tmp_path / "data/first/steps.csv", blocks(PAGE, "csv")[-1].encode())
    dataset = calib.open_dataset("data")
    assert dataset.signals(0).action.tolist() == [[-0.125, 0.5, 0], [0, 0.5, 1]]
    assert dataset.names("state") == ["state_x", "state_y"]


def test_its_checks(package, recording, patchwork):
    Path("checkpoint").symlink_to(patchwork)
    exec(blocks(PAGE, "python")[-1], {})


def test_its_policy_acts_as_the_plain_computation_does(package, patchwork):
    from safetensors.torch import load_file
    from tokenizers import Tokenizer
    from transformers import LlamaConfig, LlamaModel

    weights, config = load_file(patchwork / "model.safetensors"), authoring.PATCHWORK
    llama = LlamaModel(LlamaConfig(**config["text_config"]))
    llama.load_state_dict({name: weights[f"llama.{name}"] for name in llama.state_dict()})

    def linear(name, rows):
        return rows @ weights[f"{name}.weight"].float().T + weights[f"{name}.bias"].float()

    image, task = authoring.frame_of(0, 0)[:, :16], datasets.TASKS[0]
    patches = torch.tensor(image).reshape(2, 8, 2, 8, 3).permute(0, 2, 4, 1, 3).reshape(4, -1)
    ids = Tokenizer.from_file(str(patchwork / "tokenizer.json")).encode(task).ids
    rows = [linear("patch_proj", patches / 255), llama.embed_tokens(torch.tensor(ids))]
    rows += [linear("state_proj", torch.tensor([[1.0, 0.5]]))]
    last = llama(inputs_embeds=torch.cat(rows)[None]).last_hidden_state[0, -1]
    normalized = linear("action_head", last).detach().numpy().reshape(2, 3)
    expected = normalized * config["action"]["std"] + config["action"]["mean"]
    found = calib.load_policy(patchwork, device="cpu").act({"front": image}, [3, 0.5], task)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_its_policy_is_quantized_and_runs(package, recording, patchwork):
    keys = [f"model.checkpoint={patchwork}", "dataset=auto", f"dataset.path={recording}"]
    main(["quantize", *keys, "type=Q8_0", "output_dir=small"])
    (config,) = Path("small").rglob("config.json")
    small, original = (calib.load_policy(p, device="cpu") for p in (config.parent, patchwork))
    seen = ({"front": authoring.frame_of(0, 0)}, [1, 0.5], datasets.TASKS[0])
    assert small.nbytes < original.nbytes
    assert (
        0
        < np.linalg.norm(small.act(*seen) - original.act(*seen))
        < 0.1 * np.linalg.norm(original.act(*seen))
    )

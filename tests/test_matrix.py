import pytest

from tests.support.matrix import check_combinations

NO_INPUTS = {"actquant": "holds the inputs of OpenVLA-OFT or pi0.5 only"}
NO_ACTIONS = {"rlbench": "no action conversion"}
NO_ROWS = {"bin": "holds a language model's input embeddings", "actquant": "preprocessed inputs"}
NO_DEPTH = dict.fromkeys(["rlds", "lerobot", "irasim", "hdf5"], "needs depth")
NO_TARGET = dict.fromkeys(["stratified", "uniform", "window"], "lead to a keyframe")
CASES = {
    "smolvlm": (["model.checkpoint={smolvlm}"], NO_INPUTS),
    "openvla": (["model.checkpoint={openvla}"], NO_ACTIONS | {"irasim": "none for wrist_image"}),
    "openvla_oft": (
        ["model.checkpoint={openvla}", "model.num_images=1", "model.proprio=false"],
        NO_ACTIONS,
    ),
    "openvla_autoregressive": (["model.checkpoint={openvla}"], NO_ACTIONS | NO_INPUTS),
    "video_clip": ([], NO_ROWS),
    "bc_lang": (["model.text_encoder=null"], NO_ROWS | NO_DEPTH | NO_TARGET),
}


@pytest.mark.parametrize("model", CASES)
def test_every_pair_of_choices_verifies_or_is_refused(model, tiny_smolvlm, tiny_openvla, tmp_path):
    overrides, refused = CASES[model]
    job = [item.format(smolvlm=tiny_smolvlm, openvla=tiny_openvla) for item in overrides]
    check_combinations([f"model={model}", *job], tmp_path, refused)

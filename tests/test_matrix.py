import pytest

from tests.support.matrix import check_every_combination


@pytest.mark.parametrize(
    ("job", "sets"),
    [
        (["model=smolvlm", "model.checkpoint={smolvlm}"], 50),
        (["model=openvla", "model.checkpoint={openvla}"], 45),
        (
            [
                "model=openvla_oft",
                "model.checkpoint={openvla}",
                "model.num_images=1",
                "model.proprio=false",
            ],
            60,
        ),
        (["model=openvla_autoregressive", "model.checkpoint={openvla}"], 40),
        (["model=video_clip"], 25),
        (["model=bc_lang", "model.text_encoder=null"], 2),
    ],
)
def test_every_combination_verifies_or_is_refused(job, sets, tiny_smolvlm, tiny_openvla, tmp_path):
    job = [item.format(smolvlm=tiny_smolvlm, openvla=tiny_openvla) for item in job]
    assert check_every_combination(job, tmp_path) == sets

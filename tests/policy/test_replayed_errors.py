"""The language model's errors are those of what each policy reads."""

import pytest

from calib.base.runtime import Runtime
from calib.policy.recognition import open_model
from calib.quantize.language.quality import measure
from tests.support.observations import embeddings, noise_for, observe


@pytest.mark.parametrize("name", ["smolvla", "pi05"])
def test_an_action_expert_reads_the_last_layers_values_and_not_its_output(name, tiny):
    model = open_model({"plugin": "auto", "checkpoint": str(tiny(name))})
    policy, exact = model.policy(Runtime(), fast=False), model.language_model()
    inputs = policy.processor.inputs(observe(policy), noise_for(policy))
    (rows,) = embeddings(policy, [inputs])

    def doubling(module):
        key = f"layers.{exact.config.num_hidden_layers - 1}.{module}.weight"
        rough = exact.with_weights(lambda asked: 2 * exact.tensor(key) if asked == key else None)
        return measure(exact, rough, [inputs.sample | {"inputs_embeds": rows}], ["task"])

    unread, read = doubling("mlp.down_proj"), doubling("self_attn.v_proj")
    assert unread.hidden_error == unread.action_error == 0
    assert read.hidden_error > 0 and read.action_error > 0

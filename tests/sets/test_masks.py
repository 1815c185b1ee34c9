"""Who sees whom, in a sample and in a padded batch."""

import numpy as np
import torch

from calib.contracts.sample import attention_allowed
from calib.sets.dataloader import collate


def batch_mask(*blocks):
    samples = [
        {
            "inputs_embeds": np.ones((len(own), 2), np.float32),
            "attention_allowed": attention_allowed(np.array(own)),
        }
        for own in blocks
    ]
    return collate(samples, torch.float32, "cpu")["attention_mask"]


def test_a_row_sees_its_own_block_and_earlier_ones_that_are_not_private():
    assert attention_allowed(np.array([1, 1, -2, -2, 3])).tolist() == [
        [1, 1, 0, 0, 0],
        [1, 1, 0, 0, 0],
        [1, 1, 1, 1, 0],
        [1, 1, 1, 1, 0],
        [1, 1, 0, 0, 1],
    ]


def test_a_causal_batch_hides_its_padding():
    assert batch_mask([1, 2], [1, 2, 3]).tolist() == [[1, 1, 0], [1, 1, 1]]


def test_in_any_other_batch_a_padding_row_is_seen_by_itself_alone():
    mask = batch_mask([1, 1], [1, 1, 2])[:, 0]
    assert set(mask.unique().tolist()) == {0, torch.finfo(torch.float32).min}
    assert (mask == 0).tolist() == [
        [[1, 1, 0], [1, 1, 0], [0, 0, 1]],
        [[1, 1, 0], [1, 1, 0], [1, 1, 1]],
    ]

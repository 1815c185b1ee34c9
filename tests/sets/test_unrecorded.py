"""Sets that record neither their attention pattern nor their episodes, like the original's."""

import json
import shutil

import numpy as np
import pytest

import calib
from calib.base.notices import recording
from calib.job.merge import merge
from calib.sets.rewrite import convert
from tests.support.running import ROOT

RECORDED = ROOT / "tests/released/1.0.0/bin"


@pytest.fixture
def bare(tmp_path):
    (folder := tmp_path / "bare").mkdir()
    shutil.copy(RECORDED / "set.bin", folder)
    (folder / "set.json").write_text(json.dumps({"dataset": "libero", "num_episodes": 2}))
    return folder


def test_the_pattern_of_batches_is_the_one_asked_for_last(bare):
    for samples in (calib.load(bare, "causal"), calib.load(bare, "causal")[:1]):
        causal, asked = (
            next(iter(samples.dataloader(attention=a))) for a in (None, "bidirectional")
        )
        assert causal["attention_mask"].ndim == 2
        assert asked["attention_mask"].ndim == 4 and not asked["attention_mask"].any()
    with pytest.raises(calib.CalibError, match="Use causal or bidirectional"):
        calib.load(bare).dataloader(attention="casual")


def test_a_recorded_pattern_wins_and_says_so():
    with recording(quiet=True) as warnings:
        calib.load(RECORDED).dataloader(attention="bidirectional")
        assert warnings == []
        batch = next(iter(calib.load(RECORDED).dataloader(attention="causal")))
    assert batch["attention_mask"].ndim == 4 and "attention=causal is ignored" in warnings[0]


def test_a_set_converted_with_another_pattern_is_not_up_to_date(bare, tmp_path):
    plain, output = convert(calib.load(bare), tmp_path / "plain", "bin").path, tmp_path / "out"
    causal = convert(calib.load(plain, "causal"), output, "safetensors")[0]["attention_allowed"]
    assert np.array_equal(causal, np.tri(len(causal), dtype=bool))
    with pytest.raises(calib.CalibError, match="made from other inputs"):
        convert(calib.load(plain, "bidirectional"), output, "safetensors")


def test_unknown_episodes_are_not_counted_as_one(bare, tmp_path):
    converted = convert(calib.load(bare), tmp_path / "converted", "safetensors")
    assert converted.metadata["num_episodes"] == 2
    assert merge([converted, converted], tmp_path / "merged").metadata["num_episodes"] is None

"""The example's reader, on tables as people and spreadsheets save them."""

import codecs

import pytest

import calib
from calib import CalibError
from tests.support.authoring import frame_of

pytestmark = pytest.mark.usefixtures("package")
CLEAN = 'step,task,state_x,action_x\n0,"öffne, bitte",1.5,-2\n1,"öffne, bitte",0.25,3\n'
SAME = {
    "clean": CLEAN.encode(),
    "excel": codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n").encode(),
    "old mac": CLEAN.replace("\n", "\r").encode(),
    "empty rows": ("\n" + CLEAN.replace("\n", "\n,,,\n") + "\n").encode(),
    "empty columns": CLEAN.replace("\n", ",,\n").encode(),
    "typed": CLEAN.replace("step,task,state", "Step, Task , State").replace(',"', ', "').encode(),
    "pasted spaces": CLEAN.replace(" ", "\xa0 ").encode(),
    "whole floats": CLEAN.replace("\n1,", "\n1.0,").encode(),
    "exponent": CLEAN.replace("0.25", "2.5E-01").encode(),
}
REFUSED = {
    "title": ("My robot\n" + CLEAN, "Remove any title"),
    "semicolons": (CLEAN.replace(",", ";"), "dataset.delimiter"),
    "decimal comma": (CLEAN.replace("1.5", '"1,5"'), "state_x is '1,5' at step 0"),
    "bare decimal comma": (CLEAN.replace("1.5", "1,5"), "should be step 0, with 4 cells"),
    "empty cell": (CLEAN.replace("0.25", ""), "state_x is '' at step 1"),
    "sorted": (CLEAN.replace("\n0", "\n2"), "should be step 0"),
    "total": (CLEAN + "Total,,1.75,1\n", "should be step 2"),
    "same heading": (CLEAN.replace("action_x", "state_x"), "two columns are called 'state_x'"),
    "open quote": (CLEAN.replace('bitte",0.25', "bitte,0.25"), "unexpected end of data"),
    "empty": ("", "needs a first row"),
}


def signals_of(data, root, **options):
    (root / "a").mkdir(parents=True)
    (root / "a/steps.csv").write_bytes(data)
    signals = calib.open_dataset(root, **options).trajectory(0)
    return signals.task, signals.state.tolist(), signals.action.tolist()


@pytest.mark.parametrize("data", SAME.values(), ids=SAME)
def test_a_table_is_read_however_it_was_saved(data, tmp_path):
    assert signals_of(data, tmp_path / "d") == (["öffne, bitte"] * 2, [[1.5], [0.25]], [[-2], [3]])


@pytest.mark.parametrize("text, said", REFUSED.values(), ids=REFUSED)
def test_a_doubtful_table_is_refused_by_name(text, said, tmp_path):
    with pytest.raises(CalibError, match=f"a/steps.csv.*{said}"):
        signals_of(text.encode(), tmp_path / "d")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_refused(encoding, tmp_path):
    with pytest.raises(CalibError, match="Save it as UTF-8"):
        signals_of(CLEAN.encode(encoding), tmp_path / "d")


def test_options_choose_the_delimiter_and_the_columns(tmp_path):
    data = CLEAN.replace(",", ";").encode()
    _, state, _ = signals_of(data, tmp_path / "d", delimiter=";", state=["action_x", "state_x"])
    assert state == [[-2, 1.5], [3, 0.25]]
    with pytest.raises(CalibError, match=r"dataset\.state=.* must name columns"):
        signals_of(CLEAN.encode(), tmp_path / "e", state="absent")


def test_columns_in_another_order_are_refused_or_skipped(recording):
    table = recording / "episode_1/steps.csv"
    table.write_text(table.read_text().replace("state_x,state_y", "state_y,state_x"))
    with pytest.raises(CalibError, match=r"episode_1/steps\.csv: its columns differ"):
        calib.open_dataset(recording)
    assert len(calib.open_dataset(recording, on_error="skip").episodes) == 2


def test_pictures_are_exact_and_a_missing_one_is_named(recording):
    (recording / "episode_1/front/2.png").unlink()
    dataset = calib.open_dataset(recording)
    assert (dataset.images(1, [3], "front")[0] == frame_of(1, 3)).all()
    with pytest.raises(CalibError, match=r"episode_1/front/2\.png is missing"):
        dataset.images(1, [2], "front")


def test_an_episode_without_its_table_is_named(recording):
    (recording / "episode_1/steps.csv").unlink()
    assert calib.open_dataset(recording).index.missing == ["episode_1/steps.csv"]

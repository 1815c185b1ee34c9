import gguf
import numpy as np
import pytest

from calib import CalibError
from calib.quantize.language.gguf_file import open_gguf
from tests.support import llama

WEIGHT = np.arange(64, dtype=np.float32).reshape(2, 32)


@pytest.fixture
def path(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    lists = {"words": ["", "é", "a b"], "scores": [0.5, 1.5], "nested": [["a"], ["b", "c"]]}
    for key, values in lists.items():
        writer.add_array(key, values)
    writer.add_custom_alignment(64)
    writer.add_tensor("weight", WEIGHT)
    llama.finish(writer)
    return tmp_path / "model.gguf"


def test_tensors_are_found_past_lists_of_any_kind(path):
    file, (tensor,) = open_gguf(path), gguf.GGUFReader(path).tensors
    assert (file.architecture, file.tensors["weight"].offset) == ("llama", tensor.data_offset)
    assert np.array_equal(file.values("weight"), WEIGHT)


def test_a_file_cut_anywhere_is_refused(path):
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(CalibError, match="not a whole GGUF file"):
            open_gguf(path)

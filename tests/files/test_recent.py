import pickle

from calib.files.cache import Recent


def built_again(recent, keys):
    built = []
    for key in keys:
        assert recent.get(key, lambda key=key: built.append(key) or key) == key
    return built[len(set(keys)) :]


def test_the_value_used_longest_ago_goes_first():
    assert built_again(Recent(2), ["a", "b", "a", "c", "a", "b"]) == ["b"]


def test_weights_are_bounded_but_the_last_value_stays():
    assert built_again(Recent(4, len), ["aa", "b", "c", "aa", "b", "c"]) == []
    assert built_again(Recent(4, len), ["a", "heavy", "heavy", "a"]) == ["a"]


def test_a_value_whose_building_asks_for_its_own_key_counts_once():
    recent = Recent(2)
    for key in "abcd":
        recent.get(key, lambda key=key: recent.get(key, lambda: key))
    assert [recent.get(key, lambda: "again") for key in "dcb"] == ["d", "c", "again"]


def test_a_copy_starts_empty_and_weighs_alike():
    recent = Recent(4, len)
    recent.get("a", lambda: "old")
    assert built_again(pickle.loads(pickle.dumps(recent)), ["a", "heavy", "a"]) == ["a"]

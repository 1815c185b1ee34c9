"""Folders, hub ids and URLs, and a stand-in hub that refuses, stumbles or is out of reach."""

import errno
import time
from pathlib import Path

import huggingface_hub
import pytest

import calib
from calib import CalibError
from calib.files.checkpoint import Checkpoint
from calib.files.source import open_source
from tests.support import datasets
from tests.support.hub import COMMIT, commit_of

EXPIRED = (401, {"X-Error-Message": "Invalid credentials in Authorization header"})
NO_PERMISSION = (403, {"X-Error-Message": "Please enable access to public gated repositories"})


@pytest.fixture
def server(hub_here, tmp_path):
    for number, key in enumerate(("me/policy", "me/policy@v1", "me/policy@refs/pr/2")):
        folder = hub_here.repositories[key] = tmp_path / str(number)
        folder.mkdir()
        for name in ("config.json", "optional.json"):
            (folder / name).write_text(key)
    return hub_here


@pytest.fixture
def waits(monkeypatch):
    waited = []
    monkeypatch.setattr(time, "sleep", waited.append)
    return waited


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def base(location="me/policy", revision=None):
    return Checkpoint(location, revision, key="model.base").source


@pytest.mark.parametrize("revision", ["v1", "refs/pr/2"])
def test_a_hub_id_may_name_its_revision(revision, server):
    for asked in (revision, commit_of(revision)):
        source = base(f"me/policy@{asked}")
        assert (source.label, source.commit) == ("me/policy", commit_of(revision))
        assert source.path("config.json").read_text() == f"me/policy@{revision}"


def test_a_revision_must_exist_and_agree(server):
    assert base("me/policy@v1", "v1").commit == commit_of("v1")
    with pytest.raises(CalibError, match=r"model\.revision=main another"):
        base("me/policy@v1", "main")
    with pytest.raises(CalibError, match="has no revision 'v9'"):
        base("me/policy@v9")
    Path("me/policy@v1").mkdir(parents=True)
    assert base("me/policy@v1").commit is None


def test_a_dataset_is_read_at_its_revision(hub_here, tmp_path):
    for key, count in (("me/arm", 3), ("me/arm@old", 2)):
        hub_here.repositories[key] = datasets.lerobot(tmp_path / key[3:], datasets.episodes(count))
    dataset = calib.open_dataset("me/arm@old")
    assert (dataset.name, len(dataset.episodes)) == ("arm", 2)


def test_a_tag_is_followed_unless_a_revision_was_named(server, go_offline):
    assert base("me/policy@main").at_tag("v1").commit == COMMIT
    server.failures["listing"] = [EXPIRED] * 2
    with pytest.raises(CalibError, match=r"whether me/policy has the tag v1.*expired"):
        base().at_tag("v1")
    for _ in ("online", "offline"):
        assert [base().at_tag(tag).commit for tag in ("v1", "v9")] == [commit_of("v1"), COMMIT]
        go_offline()


@pytest.mark.parametrize("route", ["listing", "file"])
@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (NO_PERMISSION, "403: Please enable access.*fine-grained token"),
        (EXPIRED, "401: Invalid credentials.*expired.*hf auth login"),
        ((403, {"X-Error-Code": "GatedRepo"}), "is gated. Accept its terms"),
    ],
)
def test_a_refusal_is_not_blamed_on_the_connection(route, failure, message, server, waits):
    server.failures[route] = [failure] * 9
    with pytest.raises(CalibError, match=rf"{message}.*local copy as model\.base") as caught:
        base().path("config.json")
    assert "connection" not in str(caught.value) and not waits


def test_a_full_cache_is_not_blamed_on_the_connection(server, monkeypatch):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", full)
    with pytest.raises(CalibError, match=r"No space left on device\. Make room"):
        base().path("config.json")


def test_a_busy_hub_is_asked_again_when_it_says(server, waits):
    limited = {"RateLimit": '"api";r=0;t=55'}
    server.failures["listing"] = [(503, {}), (429, {"Retry-After": 7}), (429, limited)]
    assert base().commit == COMMIT and waits == [1, 7 + 1, 55 + 1]


@pytest.mark.parametrize(
    ("failure", "message", "waited"),
    [((503, {}), "503.*later", [1, 2, 4]), ((429, {"Retry-After": 9}), "429.*later", [10] * 3)],
)
def test_a_hub_that_stays_busy_is_explained(failure, message, waited, server, waits):
    server.failures["listing"] = [failure] * 9
    with pytest.raises(CalibError, match=message):
        base()
    assert waits == waited


def test_a_busy_hub_is_not_waited_for_if_its_listing_was_seen(server, waits):
    base()
    server.failures["listing"] = [(503, {})] * 9
    assert base().commit == COMMIT and not waits


def test_another_programs_single_files_are_not_taken_for_the_whole(server, go_offline):
    snapshot = Path(huggingface_hub.hf_hub_download("me/policy", "config.json")).parent
    go_offline()
    with pytest.raises(CalibError, match=rf"HF_HUB_OFFLINE.*some of its files.*base={snapshot}$"):
        base()


@pytest.mark.parametrize("patterns", [None, "config.json"])
def test_another_programs_download_is_used_with_its_list(patterns, server, go_offline):
    huggingface_hub.snapshot_download("me/policy", allow_patterns=patterns, endpoint=server.url)
    go_offline()
    source = base()
    assert (source.label, source.commit) == ("me/policy", COMMIT) and source.has("optional.json")
    assert source.path("config.json").read_text() == "me/policy"
    if patterns:
        with pytest.raises(CalibError, match=r"download optional\.json.*HF_HUB_OFFLINE"):
            source.path("optional.json")


@pytest.mark.parametrize(
    ("url", "fix"),
    [
        ("gs://b/droid/", "Copy or mount its files on this machine, and give that folder as key."),
        ("https://example.invalid/arm.zip", "Copy or mount its files"),
        ("https://huggingface.co/datasets/me/arm/tree/v2.1", "Write key=me/arm@v2.1"),
        ("hf://datasets/me/arm", "Write key=me/arm"),
        ("file:///data/arm", "Copy or mount its files"),
        ("abfs://container/arm", "Copy or mount its files"),
    ],
)
def test_a_url_gets_the_way_to_its_files(url, fix):
    with pytest.raises(CalibError, match="is a URL") as caught:
        open_source(url, None, "dataset", "key")
    assert fix in str(caught.value)


def test_a_tilde_before_no_users_name_is_part_of_the_folders(tmp_path):
    with pytest.raises(CalibError, match="~data/x does not exist"):
        calib.open_dataset("~data/x")
    datasets.rlds(tmp_path / "~data/x")
    assert len(calib.open_dataset("~data/x").episodes) == 6


def test_a_dataset_is_looked_for_where_lerobot_keeps_it(hub_here, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path / "home"))
    own = datasets.lerobot(tmp_path / "home/me/arm", datasets.episodes(2))
    assert len(calib.open_dataset("me/arm").index.episodes) == 2
    hub_here.repositories["me/arm"] = datasets.lerobot(tmp_path / "pushed", datasets.episodes(3))
    counts = [len(calib.open_dataset(name).index.episodes) for name in ("me/arm", "me/arm@main")]
    assert counts == [2, 3]
    (own / ".cache/huggingface/download").mkdir(parents=True)
    assert len(calib.open_dataset("me/arm").index.episodes) == 3


def test_a_dataset_may_be_a_folder_of_a_repository(hub_here, tmp_path):
    for folder, count in (("left", 2), ("more/right", 3)):
        datasets.lerobot(tmp_path / "pushed" / folder, datasets.episodes(count))
    hub_here.repositories["me/arms"] = tmp_path / "pushed"
    found = [calib.open_dataset(f"me/arms/{folder}") for folder in ("left", "more/right")]
    assert [(d.name, len(d.index.episodes)) for d in found] == [("left", 2), ("right", 3)]
    with pytest.raises(CalibError, match="me/arms has no folder middle"):
        calib.open_dataset("me/arms/middle")


def test_the_steps_that_lerobot_pushes_are_found(hub_here, tmp_path):
    root = hub_here.repositories["me/run"] = tmp_path / "pushed"
    for step in ("001000", "002000"):
        for name in ("config.json", "model.safetensors"):
            datasets.write(root / f"checkpoints/{step}/pretrained_model/{name}", step)
    for folder in ("checkpoints/002000", "checkpoints/002000/pretrained_model"):
        assert "002000" in Checkpoint(f"me/run/{folder}").path("config.json").read_text()
    for location in ("me/run", str(root)):
        with pytest.raises(CalibError, match=r"several models: checkpoints/001000/pretrained_mo"):
            Checkpoint(location)


def test_a_run_stands_for_its_trained_model_even_after_quantizing_into_it(tmp_path):
    for folder in ("policy", "checkpoints/last/pretrained_model"):
        datasets.write(tmp_path / "run" / folder / "config.json", "{}")
    assert Checkpoint(str(tmp_path / "run")).label.endswith("pretrained_model")

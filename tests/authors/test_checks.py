"""`calib.testing` passes all our plugins, and names the promise that a planted fault breaks."""

import re

import pytest

import calib
from calib.base import registry
from calib.contracts.sampler import Pick
from calib.testing import ContractError, check_dataset, check_format, check_model, check_sampler
from tests.policy.conftest import BUILDERS
from tests.serve.recordings import write_recording
from tests.support import datasets, pools
from tests.support.authoring import edit


@pytest.mark.parametrize("name", registry.names("dataset"))
def test_our_datasets(name, tmp_path):
    writers = datasets.WRITERS | {"recording": write_recording}
    check_dataset(name, **{} if name == "demo" else {"path": writers[name](tmp_path / "d")})


@pytest.mark.parametrize("config", pools.SAMPLERS, ids=str)
def test_our_samplers(config):
    check_sampler(**config)


def test_replay(libero, collect):
    source = collect("targets_only=true").path
    check_sampler("replay", calib.open_dataset(libero), source=str(source))


@pytest.mark.parametrize("name", registry.names("format"))
def test_our_formats(name):
    check_format(name)


@pytest.mark.parametrize("family", BUILDERS)
def test_our_policies(family, libero, tmp_path):
    from calib.policy.recognition import resolve_model

    config = resolve_model({"plugin": "auto", "checkpoint": str(BUILDERS[family](tmp_path / "m"))})
    check_model(dataset=calib.open_dataset(libero, convention="libero"), **config)


def test_our_other_models(tmp_path):
    clips = calib.open_dataset(datasets.irasim(tmp_path / "irasim"))
    check_model("video_clip", clips, [Pick(0, (0, 1, 2)), Pick(1, (2, 4, 6))])
    keyframes = calib.open_dataset(datasets.rlbench(tmp_path / "rlbench"))
    picks = [Pick(0, (0,), 5, 0, False), Pick(1, (5,), 11, 1, True)]
    check_model("bc_lang", keyframes, picks, text_encoder=None)


@pytest.fixture
def checks(package, recording, patchwork):
    """By the example's module that each runs."""

    def policy():
        check_model("patchwork", calib.open_dataset(recording), checkpoint=str(patchwork))

    return {
        "dataset": lambda: check_dataset("csv_png", path=recording),
        "sampler": lambda: check_sampler("last"),
        "format": lambda: check_format("npz", compress=True),
        "model": lambda: check_model("colours", calib.open_dataset(recording)),
        "policy": policy,
        "network": policy,
    }


def test_the_examples(checks):
    for check in checks.values():
        check()


LAST = "[Pick(episode, (pool.usable[episode][-1],))]"
PICKS = "    def picks("
READER = "    def reader("
PLAN = "    def plan(self, pools, seed):\n        return {}\n\n" + PICKS
FINISH = "    def finish(self, place, frames, metadata):\n        {}\n\n" + READER
SAVE = "save(path, **sample)"
IS_EXPORTING = "__import__('torch').compiler.is_exporting()"
STEP = "        actions = self.action_head("
EMBED = "        state = inputs["
FAULTS = [
    ("dataset", "origin=name", "origin=name, checksum=str(np.random.rand())", "same ones each"),
    ("dataset", "[self.source.path(name) for", "[name for", "files that exist"),
    ("dataset", "origin=name", "origin=name, address=(Path(name),)", "can be cached"),
    ("dataset", "np.arange(episode.length)", "np.arange(episode.length) + 1", "step is not 0, 1"),
    ("dataset", 'len(table["step"]), origin', 'len(table["step"]) - 1, origin', "4 rows for 3"),
    ("dataset", "Episode(task,", "Episode(name,", "listed as 'episode_0"),
    ("dataset", "return self._columns(", 'return ["t"] + self._columns(', "3 names for 2"),
    ("dataset", "for step in steps]", "for step in range(len(steps))]", "when it is read alone"),
    ("dataset", ".read_bytes())", ".read_bytes()) / 255", "a uint8 frame"),
    ("dataset", '(".csv", ".png")', '".csv"', "every file that is read"),
    (
        "dataset",
        "        return index",
        "        self.f = lambda: 0\n        return index",
        "pickled",
    ),
    ("dataset", "return any(", "return True or any(", "accepts a lone README"),
    ("dataset", "self.choose_split", "list", "split=absent has episodes"),
    ("dataset", "depth=2", "depth=1", "it refuses"),
    ("sampler", "pool.usable[episode][-1]", "pool.episodes[episode].length - 1", "pool.usable"),
    ("sampler", "[-1],)", "[-1], 30)", "has an unused step"),
    ("sampler", "(pool.usable[episode][-1],)", "[pool.usable[episode][-1]]", "a tuple of ints"),
    ("sampler", LAST, f"{LAST} * 2", "given twice"),
    ("sampler", "[-1]", "[__import__('random').randrange(50)]", "the pools and the seed"),
    ("sampler", PICKS, PLAN.format("super().plan(pools, seed)[:1]"), "1 lists for 2 pools"),
    ("sampler", PICKS, PLAN.format("[[Pick(0, (n,)) for n in range(9)], []]"), "=7 gave 9"),
    ("sampler", PICKS, PLAN.format("[[Pick(0, (0,))], []]"), "share no episode"),
    ("format", '"arrays")', '"array")', "`holds` names"),
    ("format", "yield path", "yield place.file('.npz')", "did not give set-0.npz"),
    ("format", "enumerate(samples, start)", "enumerate(samples)", "rewrote set-"),
    ("format", READER, FINISH.format("return place.folder"), "gives JSON data"),
    ("format", READER, FINISH.format("place.file('-0.npz').write_bytes(b'')"), "`header_size`"),
    ("format", READER, FINISH.format("return np.random.rand()"), "run twice"),
    ("format", SAVE, "save(path, n=vars(self).setdefault('n', start), **sample)", "resumed run"),
    ("format", SAVE, "save(path, **samples[0])", "gives each sample back"),
    ("format", "dict(np.load(file))", "{k: v[:1] for k, v in np.load(file).items()}", "sample 4"),
    ("model", "np.array([])", "np.random.rand(9) * 99", "on the moment alone"),
    ("model", "BOX))", "BOX)) / 255", "keeps them uint8"),
    ("model", "self.grid = grid", "self.grid, self.f = grid, lambda: 0", "pickled"),
    ("model", "for inputs in batch", "for inputs in batch[:1]", "1 samples for 2"),
    ("model", "np.float32(255)", "np.float32('nan')", "finite NumPy arrays"),
    ("model", "np.float32(255)", "np.float32(len(batch))", "on its batch"),
    ("model", "return 3", "return 4", "(16, 3), not (16, 4)"),
    (
        "policy",
        "self.processor = processor\n",
        "self.processor = processor\n\n    def prepare(self, moment):\n"
        "        return self.processor.rows(moment.task.upper(), self.state(moment), [(0, 0)])\n",
        "embeddings that a set holds",
    ),
    (
        "policy",
        "self.processor = processor\n",
        "self.processor = processor\n\n    def recorded(self, moment):\n"
        "        return [part[:1] for part in super().recorded(moment)]\n",
        "`recorded` gave (1, 3)",
    ),
    ("network", "[:, -1])", "[:, -1] * len(self.use))", "replaying"),
    (
        "network",
        "self.patch_proj(patches)",
        "self.patch_proj(patches).detach()",
        "vision gets none",
    ),
    ("network", STEP, f"        bool(context['hidden'].sum() > 0)\n{STEP}", "`step` fails"),
    ("network", "/ 255", f"/ (255 + 99 * {IS_EXPORTING})", "the eager answer"),
    ("network", EMBED, f"        int(inputs['segments'].shape[1])\n{EMBED}", "another length"),
    ("network", "def step(", "def read_out(", "CHANGELOG.md"),
    ("network", "from calib", "from calib.nn.decoder import Rows\nfrom calib", "CHANGELOG.md"),
]


@pytest.mark.parametrize("module, old, new, said", FAULTS, ids=[f[3] for f in FAULTS])
def test_a_planted_fault_is_named(module, old, new, said, checks, package):
    edit(package / f"{module}.py", old, new)
    with pytest.raises(ContractError, match=f"breaks the promise that .*{re.escape(said)}"):
        checks[module]()


def test_a_reader_that_keeps_what_it_scanned_is_caught(checks, package):
    edit(package / "dataset.py", "        return index", "        self.n = 4\n        return index")
    edit(package / "dataset.py", "np.arange(episode.length)", "np.arange(self.n)")
    with pytest.raises(ContractError, match="nothing from `scan` but the index") as caught:
        checks["dataset"]()
    assert isinstance(caught.value.__cause__, AttributeError)

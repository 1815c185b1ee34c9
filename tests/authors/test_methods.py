"""A method of somebody else's: as a plugin, as an object, and under `check_method`."""

import json
from pathlib import Path

import pytest
import torch

import calib
from calib import CalibError
from calib.cli.main import main
from calib.nn.blocks import pack_integers
from calib.plugin import Grid, Method, decode, round_matrix
from calib.quantize.ggml.grid import GRID_TYPES
from calib.testing import ContractError, check_method
from tests.support import authoring


@pytest.fixture
def job(package, recording, patchwork):
    where = [f"model.checkpoint={patchwork}", "dataset=auto", f"dataset.path={recording}"]
    return [*where, "sampler.frames=8", "holdout_frames=4"]


def weights_of(result):
    return [file.read_bytes() for file in sorted(result.policy.glob("weights-*"))]


@pytest.mark.parametrize("type", GRID_TYPES)
def test_a_grid_packs_what_it_calls_nearest(type):
    weight, other = torch.randn(2, 8, 72, generator=torch.Generator().manual_seed(0))
    grid = Grid(round_matrix(weight, type), type, 72)
    torch.testing.assert_close(decode(grid.pack(grid.values), type, 72), grid.values)
    torch.testing.assert_close(decode(grid.pack(other), type, 72), grid.nearest(other))
    every = torch.stack([grid.scales * level + grid.offsets for level in grid.levels])
    torch.testing.assert_close((grid.nearest(other) - other).abs(), (every - other).abs().amin(0))
    assert torch.equal(grid.nearest(other[:, 5], 5), grid.nearest(other)[:, 5])


@pytest.mark.parametrize("name", ["plain", "imatrix", "compensated", "action"])
def test_ours_keep_the_promises(name):
    check_method(name)


def _drifting(self, weight, type, statistics):
    self.calls = getattr(self, "calls", 0) + 1
    return round_matrix(weight * (1 + self.calls / 1e4), type)


def _too_many_levels(self, weight, type, statistics):
    scales = weight.abs().amax(1, keepdim=True) / 127
    own = pack_integers(scales, (weight / scales).round())
    return own if type == "W8A8" else round_matrix(weight, type)


def _dividing(self, weight, type, statistics):
    grid = Grid(round_matrix(weight, type), type, weight.shape[1])
    return grid.pack(weight * statistics.energy / statistics.energy)


@pytest.mark.parametrize(
    ("needs", "round", "message"),
    [
        (["hesian"], _dividing, "Did you mean 'hessian'"),
        ([], _dividing, "did not ask for 'energy'"),
        (["energy"], _dividing, "copes with a row of zeros"),
        ([], lambda self, w, type, s: w, "gave torch.float32 .* Return what round_matrix"),
        ([], lambda self, w, type, s: round_matrix(w.flip(0), type), "stand for the matrix"),
        ([], _drifting, "a second call gave other codes"),
        ([], _too_many_levels, "a level outside -64 to 64"),
    ],
)
def test_the_check_names_a_mistake(needs, round, message):
    with pytest.raises(ContractError, match=message):
        check_method(type("Mine", (Method,), {"needs": needs, "round": round}))


def test_a_sweep_over_methods_ends_with_one_table_and_plot(job, capsys):
    methods = "method=plain,action,descent"
    main(["quantize", "-m", *job, methods, "type=N3", "hydra.sweep.dir=s"])
    assert "method=descent" in capsys.readouterr().out.splitlines()[-1]
    plain, _, descent = json.loads(Path("s/comparison.json").read_text())["jobs"]
    assert descent["relative_action_error"] < plain["relative_action_error"]
    assert Path("s/size_against_error.png").is_file()


def test_options_and_edits_give_another_result_and_budgets_and_w8a8_come_free(job, package):
    def made(*keys):
        return calib.quantize_policy(*job, "method=descent", *keys)

    budget = ("bits=3", "holdout_frames=0")
    first, more = made(*budget), made(*budget, "method.passes=1")
    assert first.quality["bits_per_weight"] <= 3 and more.quality["method_options"] == {"passes": 1}
    authoring.edit(package / "method.py", "range(self.options.passes)", "range(0)")
    assert len({tuple(weights_of(one)) for one in (first, more, made(*budget))}) == 3
    authoring.edit(package / "method.py", "range(0)", "range(2)")
    integers = made("type=W8A8").quality
    assert 0 < integers["relative_action_error"] < 0.1
    assert any(str(item["type"]).startswith("W8A8") for item in integers["allocation"])


def test_an_object_gets_each_statistic_as_it_is_defined(job):
    seen = {}

    class Spy(Method):
        needs = ("energy", "hessian", "tokens", "gradients", "shortfall")

        def round(self, weight, type, statistics):
            x = statistics.tokens  # There are so few that all are kept.
            torch.testing.assert_close(statistics.hessian, x.T @ x, rtol=1e-4, atol=1e-3)
            torch.testing.assert_close(statistics.energy, x.square().sum(0), rtol=1e-4, atol=1e-3)
            assert statistics.gradients.shape[1] == statistics.shortfall.shape[1] == len(weight)
            seen[statistics.name] = float(statistics.shortfall.norm())
            for own in (statistics.hessian, statistics.energy, x):
                own.zero_()  # The next matrix on the same input must not notice.
            return round_matrix(weight, type)

    result = calib.quantize_policy(*job, method=Spy())
    first, *_, last = seen.values()
    assert first == 0 < last and len(seen) == 15
    assert result.quality["method"] == "spy" and "method=spy" in result.quality["command"]
    assert result.quality["relative_action_error"] == pytest.approx(
        result.quality["yardsticks"]["plain"], rel=1e-3
    )


def test_a_function_may_draw_random_numbers_and_never_gets_an_earlier_result(job):
    def plain(weight, type, statistics):
        return round_matrix(weight + spread * torch.randn_like(weight), type)

    results = []
    for spread in (0.01, 0.01, 0.02):  # noqa: B007  The function reads it.
        results.append(calib.quantize_policy(*job, "holdout_frames=0", method=plain))
    first, again, other = map(weights_of, results)
    assert first == again != other and results[0].quality["method"] == "plain_object"
    with pytest.raises(CalibError, match=r"(?s)cannot be rounded. method=lambda gave None"):
        calib.quantize_policy(*job, method=lambda *_: None)
    for keys, message in (
        ({"method": 3}, "subclass of calib.plugin.Method"),
        ({"method": "decent"}, "Did you mean 'descent'"),
        ({"method": "descent", "type": "IQ2_XS"}, "cannot round to IQ2_XS"),
    ):
        with pytest.raises(CalibError, match=message):
            calib.quantize_policy(*job, **keys)

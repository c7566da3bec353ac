"""The solver on matrices alone, judged by the error of the layer's results."""

import numpy as np
import pytest

from qtool.solvers.cholesky import factorize, substitute
from qtool.solvers.hessian import Hessian, Share, refit
from qtool.solvers.scales import block_scales
from qtool.solvers.solve import Scheme, solve
from qtool.targets.weight_schemes import WeightScheme
from tests.support.kernel_paths import every_path  # noqa: F401

ROWS = 100_000
CHANNELS, BLOCKS = WeightScheme("int4", True, True), WeightScheme("int4", False, True, 32)
FORMS = {
    "int4 per channel": CHANNELS,
    "int4 in blocks": BLOCKS,
    "int4 in long blocks": WeightScheme("int4", False, True, 128),
    "int8 per channel": WeightScheme("int8", True, True),
    "uint8 per tensor": WeightScheme("uint8", False, False),
}


def layer(groups=2, outputs=20, columns=128):
    """Weights, and a covariance whose directions span 30 dB."""
    random = np.random.default_rng(0)
    mixing = np.geomspace(1, 0.03, columns)[:, None] * random.normal(size=(groups, columns, columns))
    return np.float32(random.normal(size=(groups, outputs, columns))), np.float32(mixing.mT @ mixing)


def hessian_of(covariance, **more):
    return Hessian(ROWS, [Share(covariance, np.zeros(0))], **more)


def values_of(solution):
    codes, scales, zero_points = solution
    return ((codes.reshape(len(scales), -1) - zero_points[:, None]) * scales[:, None]).reshape(codes.shape)


def error(weights, covariance, solution):
    missed = values_of(solution) - weights
    return np.vdot(missed @ covariance, missed)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_correlated_inputs_let_errors_cancel(form):
    weights, covariance = layer()
    independent = hessian_of(covariance * np.eye(128, dtype="f4"))
    nearest, fitted = (solve(weights, each, Scheme(form)) for each in (independent, hessian_of(covariance)))
    assert error(weights, covariance, fitted) < 0.4 * error(weights, covariance, nearest)
    assert np.ptp(fitted.codes.astype(int)) < 2 ** int(form.dtype[-1])


@pytest.mark.parametrize("variance", [1, 0], ids=["independent", "silent"])
def test_without_correlation_it_rounds_to_nearest_within_the_bounds(variance):
    weights, covariance = layer()
    hessian = hessian_of(variance * covariance * np.eye(128, dtype="f4"))
    codes, _, _ = solve(weights, hessian, Scheme(CHANNELS, lowest_scale=0.25, highest_scale=0.25))
    np.testing.assert_array_equal(codes, np.clip(np.rint(weights * 4), -8, 7))


@pytest.mark.parametrize(("form", "columns"), [(BLOCKS, 128), (CHANNELS, 9)], ids=["blocks", "short filters"])
def test_a_search_of_scales_errs_less(form, columns):
    weights, covariance = layer(outputs=100, columns=columns)
    plain, searched = (solve(weights, hessian_of(covariance), Scheme(form, tries)) for tries in (1, 12))
    assert error(weights, covariance, searched) < 0.85 * error(weights, covariance, plain)


def test_block_scales_can_be_stored_and_threads_change_nothing():
    weights, covariance = layer(groups=1, outputs=2000)
    one, three = (solve(weights, hessian_of(covariance), Scheme(BLOCKS, 4), threads) for threads in (1, 3))
    np.testing.assert_array_equal(values_of(one), values_of(three))
    np.testing.assert_array_equal(one.scales, block_scales(one.scales).astype(np.float16))


def test_a_tied_table_stays_closer_to_its_values():
    weights, covariance = layer()
    free, tied = (solve(weights, hessian_of(covariance, is_tied=each), Scheme(BLOCKS)) for each in (False, True))
    assert np.square(values_of(tied) - weights).sum() < 0.7 * np.square(values_of(free) - weights).sum()


def test_neither_a_huge_channel_nor_many_dead_ones_set_the_damping():
    _, covariance = layer(groups=1, columns=32)
    padded = np.pad(covariance, ((0, 0), (0, 96), (0, 96)))
    padded[0, 32, 32] = 1000 * covariance[0, 0, 0]
    alone, among = (Hessian(1000 * each.shape[1], [Share(each, each)]).factor() for each in (covariance, padded))
    np.testing.assert_allclose(among.column_costs[0, :32], alone.column_costs[0], rtol=0.05)


@pytest.mark.parametrize("size", [1e-12, 1e-4, 1e6])
def test_a_group_of_noise_is_rounded_to_nearest_and_spoils_no_other(size):
    """An input that never varies leaves nothing but rounding noise as its covariance."""
    (weights, covariance), noise = layer(columns=9), np.random.default_rng(1).normal(size=(9, 9))
    covariance[1], scheme = size * (noise + noise.T), Scheme(FORMS["int8 per channel"])

    both = solve(weights, hessian_of(covariance), scheme)

    np.testing.assert_array_equal(both.codes[:1], solve(weights[:1], hessian_of(covariance[:1]), scheme).codes)
    assert np.abs(both.codes[1] - weights[1] / both.scales[20:, None]).max() < 0.7


@pytest.mark.parametrize("sign", [1, -1], ids=["both halves", "one half"])
def test_a_refit_takes_on_only_what_both_halves_show(sign):
    weights, covariance = layer()
    covariance += np.eye(128, dtype="f4")
    change = 0.1 * np.roll(weights, 1, axis=2)
    halves = [Share(covariance / 2, each * covariance @ change.mT / 2) for each in (1, sign)]
    np.testing.assert_allclose(refit(weights, Hessian(ROWS, halves)), weights + change * (sign > 0), atol=0.02)


def test_a_refit_survives_a_covariance_that_is_not_positive_definite():
    half = Share(np.float32([[[1, 2], [2, 1]]]), np.ones((1, 2, 3), np.float32))
    assert np.isfinite(refit(np.ones((1, 3, 2), np.float32), Hessian(100, [half, half]))).all()


@pytest.mark.parametrize("size", [1, 9, 64, 65, 200])
def test_a_factor_solves_as_numpy_does(size):
    random = np.random.default_rng(size)
    rows, targets = random.normal(size=(3, 4 * size, size)), random.normal(size=(3, size, 5))
    matrices = rows.mT @ rows + np.eye(size)

    factor = factorize(np.float32(matrices))

    np.testing.assert_allclose(factor.lower, np.linalg.cholesky(matrices), atol=1e-4)
    np.testing.assert_allclose(substitute(factor, np.float32(targets)), np.linalg.solve(matrices, targets), atol=1e-5)


@pytest.mark.usefixtures("every_path")
@pytest.mark.parametrize("last", [-1.0, 0.0, np.nan])
def test_a_matrix_that_is_not_positive_definite_has_no_factor(last):
    with pytest.raises(np.linalg.LinAlgError):
        factorize(np.diag(np.float32([1, 2, last]))[None])


def test_a_refit_does_not_follow_an_event_that_fills_one_half():
    weights, covariance = layer()
    halves = [Share(size * covariance, size * covariance @ weights.mT) for size in (1, 1e4)]
    np.testing.assert_allclose(refit(weights, Hessian(ROWS, halves)), weights, atol=0.01)


@pytest.mark.parametrize("form", [BLOCKS, FORMS["int4 in long blocks"]])
def test_each_sweep_of_descent_lowers_the_error_on_scales_that_can_be_stored(form):
    weights, covariance = layer(columns=256)
    weights[:, 0] = 0
    solutions = [solve(weights, hessian_of(covariance), Scheme(form, 12, sweeps=sweeps)) for sweeps in range(3)]
    none, one, two = (error(weights, covariance, solution) for solution in solutions)
    assert two < one < none
    np.testing.assert_array_equal(block_scales(solutions[2].scales), solutions[2].scales)
    assert (solutions[2].codes.min(), solutions[2].codes.max()) == (-8, 7)

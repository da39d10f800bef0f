"""The draws have the distribution that the paper describes. Bounds are in standard errors."""

import pytest
import torch

from hybrid_bootstrap.nn import SampledDropout, draw, hybrid_bootstrap, sampled_dropout


def coins(seed, shape=(256, 1024)):
    """Fair coins as +1 and -1."""
    return draw(torch.empty(shape), p=0.5, seed=torch.tensor(seed)).swapped.float() * 2 - 1


def assert_uncorrelated(series):
    """Every pair of rows has the correlation of independent fair coins."""
    count, length = series.shape
    scores = (series @ series.T)[tuple(torch.triu_indices(count, count, 1))] / length**0.5
    assert scores.abs().max() < 5.5
    assert abs(scores.square().mean() - 1) < 5 * (2 / len(scores)) ** 0.5


def assert_uniform(values):
    """Kolmogorov's test against Uniform(0, 1), at the 0.1% level."""
    distance = (values.sort().values - torch.linspace(0, 1, len(values))).abs().max()
    assert distance < 1.95 / len(values) ** 0.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("p", [0.0005, 0.1, 0.45, 0.999])
def test_the_rate_is_exact_in_any_precision(p, dtype):
    x = torch.arange(2, dtype=dtype)[:, None].expand(2, 500_000)
    changed = hybrid_bootstrap(x, p=p, seed=torch.tensor(0)) != x
    assert abs(changed.float().mean() - p) < 4 * (p * (1 - p) / x.numel()) ** 0.5


def test_levels_are_uniform_and_each_example_swaps_at_its_own():
    levels, swapped, _ = draw(torch.empty(2000, 500), 0.6, seed=torch.tensor(1))
    assert_uniform(levels / 0.6)
    error = (swapped.float().mean(1) - levels) / (levels * (1 - levels) / 500).sqrt()
    assert abs(error.mean()) < 0.1
    assert abs(error.std() - 1) < 0.07


def test_rows_are_independent():
    assert_uncorrelated(coins(2))


def test_positions_are_independent():
    assert_uncorrelated(coins(3, (2048, 256)).T)


def test_no_example_has_a_pattern_along_its_positions():
    spectrum = torch.fft.rfft(coins(4, (128, 8192)))[:, 1:-1].abs().square() / 8192
    assert spectrum.max() < 20  # each bin is exponential with mean 1, and there are e^13 of them


@pytest.mark.parametrize("stride", [1, 2**32])
def test_calls_with_nearby_seeds_are_independent(stride):
    seeds = [2**61 + i * stride for i in range(100)]
    assert_uncorrelated(torch.stack([coins(seed, (16, 128)).flatten() for seed in seeds]))
    levels = torch.stack([draw(torch.empty(400), 1, seed=torch.tensor(s)).levels for s in seeds])
    assert_uniform(levels[:, 0])
    assert_uncorrelated((levels - 0.5) * 12**0.5)


def test_drawn_shifts_are_uniform_and_never_zero():
    x = torch.arange(5)
    shifts = torch.stack([hybrid_bootstrap(x, p=1, seed=s)[0] for s in torch.arange(2000)])
    counts = shifts.bincount(minlength=5)
    assert counts[0] == 0
    assert (counts[1:] - 500).abs().max() < 4 * (2000 * 0.25 * 0.75) ** 0.5


@pytest.mark.parametrize(
    ("mask", "shared"), [("basic", []), ("grid", [1]), ("channel", [2, 3])], ids=str
)
def test_a_mask_is_shared_along_exactly_its_axes(mask, shared):
    kept = sampled_dropout(torch.ones(8, 8, 8, 8), p=0.5, mask=mask, seed=torch.tensor(5)) > 0
    assert [d for d in range(4) if (kept == kept.narrow(d, 0, 1)).all()] == shared


def test_sampled_dropout_keeps_each_examples_mean():
    torch.manual_seed(0)
    means = SampledDropout(0.65)(torch.ones(50, 20_000)).mean(1)
    assert (means - 1).abs().max() < 0.04

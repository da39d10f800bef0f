"""What the layers compute, and how they treat awkward input."""

import copy
import pickle
import re
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn

from hybrid_bootstrap.nn import (
    HybridBootstrap,
    SampledDropout,
    draw,
    hybrid_bootstrap,
    sampled_dropout,
)

LAYERS = pytest.mark.parametrize("layer", [HybridBootstrap, SampledDropout])
FUNCTIONS = pytest.mark.parametrize("function", [hybrid_bootstrap, sampled_dropout])
MASKS = pytest.mark.parametrize("mask", ["basic", "grid", "channel"])
SEED = torch.tensor(42)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@MASKS
def test_the_papers_formula_and_its_gradient(mask):
    x, gradient = torch.randn(7, 4, 5, 5, requires_grad=True), torch.randn(7, 4, 5, 5)
    levels, swapped, partners = draw(x, 0.9, mask=mask, seed=SEED)
    keep = (~swapped).float()
    formulas = {
        hybrid_bootstrap: x * keep + x[partners] * (1 - keep),
        sampled_dropout: x * keep / (1 - levels[:, None, None, None]),
    }
    for function, expected in formulas.items():
        actual = function(x, 0.9, mask=mask, seed=SEED)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(y, x, gradient) for y in (actual, expected))
        )


@pytest.mark.parametrize("batch", [2, 3, 7, 104])
def test_no_example_is_its_own_partner(batch):
    rows = torch.arange(batch)
    for shift in (None, 1, batch - 1, batch, batch + 1, 2 * batch, 1000 * batch):
        partners = HybridBootstrap(p=1, shift=shift)(rows)
        assert (partners != rows).all()
        assert torch.equal(partners.sort().values, rows)
        if shift is not None:
            assert torch.equal(partners, (rows + 1 + (shift - 1) % (batch - 1)) % batch)


def test_a_batch_of_one_passes_through_with_one_warning():
    layer, x = HybridBootstrap(p=1), torch.randn(1, 8)
    with pytest.warns(UserWarning, match="batch of one") as caught:
        assert all(layer(x) is x for _ in range(3))
    assert len(caught) == 1
    assert torch.equal(layer(torch.arange(2)), torch.tensor([1, 0]))


def test_dropout_needs_no_partner():
    with warnings.catch_warnings(action="error"):
        assert SampledDropout(p=0.5)(torch.ones(1, 99)).unique().tolist() == [0, 2]


@LAYERS
@pytest.mark.parametrize("shape", [(0, 4), (4, 0)])
def test_empty_input(layer, shape):
    assert layer()(torch.empty(shape)).shape == shape


@LAYERS
def test_eval_mode_and_level_zero_are_the_identity(layer):
    x, state = torch.randn(4, 8), torch.get_rng_state()
    assert all(off(x) is x for off in (layer().eval(), layer(0), layer(p=0)))
    assert torch.equal(torch.get_rng_state(), state)
    assert not layer().state_dict()


@FUNCTIONS
def test_a_level_in_a_tensor_equals_the_number(function):
    x = torch.randn(16, 256)
    assert function(x, training=False) is x
    for name, level in (("u", 0.45), ("p", 0.1), ("p", 0.0), ("p", 1.0)):
        results = [function(x, **{name: v}, seed=SEED) for v in (level, torch.tensor(level))]
        assert torch.equal(*results)


def test_dropout_at_level_one_gives_zeros():
    x = torch.tensor([[1.0, torch.inf, torch.nan]], requires_grad=True)
    y = sampled_dropout(x, p=1)
    assert y.tolist() == torch.autograd.grad(y.sum(), x)[0].tolist() == [[0, 0, 0]]


@LAYERS
def test_manual_seed_reproduces_a_run(layer):
    def run():
        torch.manual_seed(3)
        return torch.stack([layer()(torch.arange(256.0).view(4, 64)) for _ in range(2)])

    first = run()
    assert torch.equal(first, run())
    assert not torch.equal(*first)


@pytest.mark.parametrize(
    "dtype",
    [
        *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn),
        *(torch.int64, torch.int32, torch.uint16, torch.uint8, torch.complex64, torch.complex128),
    ],
    ids=str,
)
def test_any_bit_pattern_of_any_dtype_is_copied_exactly(dtype):
    raw = torch.randint(256, (5, 2000, dtype.itemsize), dtype=torch.uint8)
    raw[0, :50] = 255  # a NaN with a payload
    x = raw.view(dtype)
    _, swapped, partners = draw(x, p=0.5, seed=SEED)
    actual = hybrid_bootstrap(x, p=0.5, seed=SEED).view(torch.uint8)
    assert torch.equal(actual, torch.where(swapped, raw[partners], raw))


def test_booleans_and_lazily_conjugated_input():
    for x in (torch.rand(4, 9) < 0.5, torch.randn(4, 9, dtype=torch.complex64).conj()):
        assert torch.equal(hybrid_bootstrap(x, p=1, shift=1), x.roll(-1, 0))


@FUNCTIONS
def test_complex_gradients(function):
    x = torch.randn(3, 4, dtype=torch.complex128, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: function(x, p=0.5, seed=SEED), x)


@FUNCTIONS
@MASKS
def test_channels_last_stays_and_changes_no_value(function, mask):
    x = torch.randn(4, 8, 5, 5)
    last = x.contiguous(memory_format=torch.channels_last).requires_grad_()
    y = function(last, mask=mask, seed=SEED)
    assert y.stride() == torch.autograd.grad(y, last, y.detach())[0].stride() == last.stride()
    assert torch.equal(y, function(x, mask=mask, seed=SEED))


@FUNCTIONS
def test_only_the_seed_is_saved_for_backward(function):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()), lambda x: x):
        function(torch.randn(8, 100, requires_grad=True))
    assert saved == [1]


@MASKS
def test_time_first_equals_batch_first(mask):
    x, options = torch.randn(4, 6, 8), {"mask": mask, "channel_dim": -1, "seed": SEED}
    time_first = hybrid_bootstrap(x.transpose(0, 1).contiguous(), batch_dim=1, **options)
    assert torch.equal(time_first.transpose(0, 1), hybrid_bootstrap(x, **options))


@pytest.mark.parametrize(
    ("order", "options"),
    [
        ((0, 1, 2), {}),
        ((1, 0, 2), {"batch_dim": 1}),
        ((0, 1, 2), {"mask": "channel", "channel_dim": -1}),
        ((0, 2, 1), {"mask": "grid"}),
    ],
)
def test_padding_is_neither_borrowed_nor_overwritten(order, options):
    padding = torch.arange(5) >= torch.tensor([[5], [1], [3], [4], [2]])  # square, on purpose
    x = torch.randn(5, 5, 5).masked_fill(padding[:, :, None], torch.nan).permute(order)
    x.requires_grad_()
    options = {"p": 0.8, "padding_mask": padding, "seed": SEED, **options}
    y = hybrid_bootstrap(x, **options)
    real = ~x.isnan()
    assert torch.equal(~y.isnan(), real)
    assert (y != x)[real].any()
    assert not torch.autograd.grad(y[real].sum(), x)[0][~real].any()
    _, swapped, partners = draw(x, **options)
    expected = torch.where(swapped, x.index_select(options.get("batch_dim", 0), partners), x)
    assert torch.equal(y[real], expected[real])


def test_a_padding_mask_with_all_axes_is_broadcast():
    x, padding = torch.randn(3, 4, 6), torch.rand(3, 1, 6) < 0.4
    y = HybridBootstrap(p=1, shift=1)(x, padding)
    assert torch.equal(y, torch.where(padding | padding.roll(-1, 0), x, x.roll(-1, 0)))


@LAYERS
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("u", value) for value in (-0.1, 1.5, float("nan"), "0.5", True, None)],
        *[("p", value) for value in (-0.1, 2, float("inf"))],
        *[("shift", value) for value in (0, -1, 1.5)],
        ("mask", "spatial"),
        ("batch_dim", "time"),
        ("channel_dim", 1.0),
    ],
)
def test_a_bad_option_raises_at_once_and_is_named(layer, name, value):
    with pytest.raises((TypeError, ValueError), match=f"{name} .*{re.escape(repr(value))}"):
        layer(**{name: value})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_dim": 3}, "batch_dim=3"),
        ({"mask": "grid", "channel_dim": -4}, "channel_dim=-4"),
        ({"mask": "grid", "batch_dim": 1}, "both 1"),
        ({"mask": "channel", "channel_dim": -3}, "same axis"),
        ({"padding_mask": torch.zeros(5, 4, dtype=torch.bool)}, r"\(5, 4\).*needs \(4, 5\)"),
        ({"padding_mask": torch.ones(4, 5, dtype=torch.int64)}, "int64"),
        ({"padding_mask": [[True]]}, "list"),
        ({"seed": 3}, "seed .* got 3"),
        ({"seed": torch.tensor([1, 2])}, r"shape \(2,\)"),
        ({"seed": torch.tensor(1, device="meta")}, "seed is on meta"),
        ({"u": torch.tensor(0.5, dtype=torch.float64)}, "float64"),
    ],
)
def test_options_that_do_not_fit_the_input_are_named(options, message):
    for function in (hybrid_bootstrap, sampled_dropout, draw):
        with pytest.raises((TypeError, ValueError), match=message):
            function(torch.zeros(4, 5, 6), **options)


def test_unsupported_inputs_are_named():
    with pytest.raises(TypeError, match="int64"):
        SampledDropout()(torch.arange(4))
    with pytest.raises(ValueError, match="sparse"):
        HybridBootstrap()(torch.eye(3).to_sparse())


def test_a_layer_can_be_copied_pickled_and_rescheduled():
    layer, x = HybridBootstrap(p=1, shift=2), torch.arange(5)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert repr(twin) == "HybridBootstrap(p=1, mask='basic', shift=2)"
        assert torch.equal(twin(x), x.roll(-2))
    layer.p = 0
    assert layer(x) is x


@LAYERS
def test_the_output_may_be_changed_in_place(layer):
    x = torch.randn(4, 50, requires_grad=True)
    nn.Sequential(layer(), nn.ReLU(inplace=True))(x).sum().backward()
    assert torch.equal(x.grad > 0, (x.grad > 0) & (x > 0))
    assert x.grad.any()


def test_importing_needs_neither_triton_nor_torchvision():
    code = (
        "import sys; sys.modules.update(triton=None, torchvision=None, matplotlib=None);"
        "import hybrid_bootstrap.nn as nn; print(nn.HybridBootstrap())"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).startswith(b"HybridBootstrap(")

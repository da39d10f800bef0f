"""The paper profile, against the original's own figures."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from hybrid_bootstrap.common.files import SHIPPED
from hybrid_bootstrap.networks.architectures import (
    NETWORKS,
    build_network,
    next_masks,
    noise_layers,
    weight_layers,
)
from hybrid_bootstrap.networks.batches import Batches
from hybrid_bootstrap.networks.correlations import correlation_summary, sphere
from hybrid_bootstrap.networks.optimiser import example_losses
from hybrid_bootstrap.networks.pretrained.specs import FineTuning
from hybrid_bootstrap.networks.schedules import Stage
from hybrid_bootstrap.networks.specs import Spec, steps_in
from hybrid_bootstrap.networks.training import Run
from hybrid_bootstrap.runs.records import Store
from hybrid_bootstrap.sections.catalogue import SECTIONS
from hybrid_bootstrap.trees.specs import TableSpec

CPU = torch.device("cpu")


def paper(section):
    return SECTIONS[section].plan("paper").specs


@pytest.mark.parametrize(
    ("section", "runs", "total"),
    [
        ("choosing-p", 124, 1_488_000),
        ("gradients", 1, 12_000),
        ("masks", 94, 1_488_000 + 16_000),
        ("training-size", 20, 528_000),
        ("benchmarks", 8, 1_182_240),
        ("mlp", 4, 2 * 236_000),  # the original's two arms, and our two
    ],
)
def test_runs_and_steps(section, runs, total):
    assert (len(paper(section)), sum(map(steps_in, paper(section)))) == (runs, total)


@pytest.mark.parametrize(
    ("spec", "shape", "classes", "multiply_adds"),
    [
        (Spec(), (1, 28, 28), 10, 11_725_120),
        (Spec(width=5), (1, 28, 28), 10, 347_050),
        (Spec(network="mlp", width=8192), (1, 28, 28), 10, 73_613_312),
        (Spec(network="wrn", width=160), (3, 32, 32), 10, 5_483_239_680),
        (Spec(network="wrn", width=160), (3, 32, 32), 100, 5_483_297_280),
        (Spec(network="wrn", width=160), (1, 28, 28), 10, 4_195_848_960),
    ],
)
def test_multiply_adds(spec, shape, classes, multiply_adds):
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        NETWORKS[spec.network](spec, shape, classes).eval()(torch.empty(1, *shape))
    assert counter.get_total_flops() == 2 * multiply_adds


def test_regularisers_stand_where_the_original_has_them():
    def layers(spec):
        network = build_network(replace(spec, width=2), (1, 28, 28), 10)
        return [
            (round(n.level.item(), 3), n.sampled, n.mask, n.shift) for n in noise_layers(network)
        ]

    grid = [(0.45, True, "grid", shift) for shift in (1, 2, 3, 4)]
    assert layers(paper("training-size")[0]) == [
        (0.225, True, "grid", 1),
        *grid[1:],
        (0.45, True, "basic", 6),
    ]
    assert layers(paper("benchmarks")[0]) == grid[:3]
    assert layers(paper("benchmarks")[-1]) == [(0.25, False, "basic", None)] * 3
    assert layers(paper("mlp")[0]) == [(0.225, True, "basic", 1), (0.45, True, "basic", 2)]
    assert layers(paper("mlp")[1]) == [(0.25, False, "basic", None), (0.5, False, "basic", None)]


def test_rates_change_one_epoch_late_in_the_large_networks():
    resnet, mlp = paper("benchmarks")[0], paper("mlp")[0]
    assert [resnet.stage(e).rate for e in (60, 61, 359)] == pytest.approx([0.1, 0.02, 0.1 * 0.2**5])
    assert [mlp.stage(e).rate for e in (250, 251, 999)] == pytest.approx([0.1, 0.02, 0.1 * 0.2**3])
    assert [spec.augment for spec in paper("benchmarks")] == [True] * 4 + [False] * 2 + [True] * 2


@pytest.mark.parametrize(("network", "nesterov"), [("cnn", False), ("mlp", False), ("wrn", True)])
def test_the_trainer_follows_keras_update_rule(tiny, drift, network, nesterov):
    stages = (Stage(0, 0.05, 0.9), Stage(1, 0.005, 0.99), Stage(2, 0.02, 0.5))
    spec = tiny(
        3, network=network, nesterov=nesterov, weight_decay=0.1, stages=stages, precision="float32"
    )
    run = Run(spec, CPU)
    model = build_network(spec, run.data.shape, run.data.classes)
    weights = [layer.weight for layer in weight_layers(model)]
    velocities = [torch.zeros_like(parameter) for parameter in model.parameters()]
    compare = drift(model)
    for epoch, rate, momentum in stages:
        for rows in run.data.epoch(epoch).split(spec.batch_size):
            x, labels = run.data.batch(rows)
            loss = example_losses(model(x), labels).mean() + 0.1 * sum(
                w.square().sum() for w in weights
            )
            gradients = torch.autograd.grad(loss, list(model.parameters()))
            next_masks(model)
            with torch.no_grad():
                for parameter, v, g in zip(model.parameters(), velocities, gradients, strict=True):
                    v.copy_(momentum * v - rate * g)
                    parameter += momentum * v - rate * g if nesterov else v
            run.advance()
            assert compare(run) < 0.05


def test_sphering_leaves_a_dead_channel_alone(tiny):
    spec = tiny(width=8)
    data = Batches(spec, CPU)
    network = build_network(spec, data.shape, data.classes)
    first = weight_layers(network)[0]
    nn.init.constant_(first.weight[3], -1)
    sphere(network, data)
    assert (first.weight[3] == -1).all()
    assert all(parameter.isfinite().all() for parameter in network.parameters())
    summary = correlation_summary(network, data)
    assert summary["dead"][0] == 1
    assert 0 < summary["median"][0] < 1


def test_the_defaults_that_name_records_are_unchanged():
    paths = sorted(SHIPPED.glob("results/runs/*.json"))
    records = Store(SHIPPED / "results").all("runs")
    kinds = {"model": TableSpec, "backbone": FineTuning, "network": Spec}
    specs = [kinds[field](**r["spec"]) for r in records for field in kinds if field in r["spec"]]
    assert [spec.key for spec in specs] == [path.stem for path in paths]
    assert records

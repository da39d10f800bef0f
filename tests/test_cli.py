import json
import subprocess
import sys

import pytest

from hybrid_bootstrap.cli import main
from hybrid_bootstrap.experiments.catalogue import SECTIONS, choose_plans
from hybrid_bootstrap.experiments.plans import PROFILES, fullest_plan
from hybrid_bootstrap.experiments.records import workspace

pytestmark = pytest.mark.usefixtures("private")
OFFLINE = {"mnist-5k", "cancer", "diabetes"}
TINY = "training-size --profile reduced -p sizes 1 -p epochs 1 -p seeds 1 -p test_per_class 2"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train figure-7", "unknown section 'figure-7'; choose from: method, choosing-p"),
        ("train tabular-trees --profile smoke -p rate 0", "a rate must lie above 0"),
        ("reproduce training_size", "training-size"),
        ("train --profile fast", "choose from: smoke, quick, reduced, paper"),
        (
            "train mlp --profile smoke -p epoch 3",
            "unknown parameter 'epoch'; choose from: dataset, width, epochs",
        ),
        ("reproduce -p width 3", "unknown parameter 'width'"),
        ("train mlp --profile smoke -p epochs many", "epochs takes a whole number, not 'many'"),
        ("train mlp --profile smoke -p seeds 0", "seeds must be at least 1"),
        ("train training-size --profile smoke -p sizes 1,,2", "sizes takes a whole number"),
        ("train mlp -p epochs 3", "add --profile"),
        ("reproduce mlp -p epochs 3", "mlp trains nothing under quick"),
        ("train mlp --profile quick", "mlp trains nothing under quick"),
        ("train --budget soon", "such as 8m"),
        ("train --fresh", "--fresh needs --out"),
        ("train mlp --profile smoke -p dataset minst", "choose from: mnist-5k, mnist"),
        ("train mlp --profile smoke --scheduler nonsense://x", "no Dask scheduler"),
        ("bench everything", "choose from: layers, engine"),
    ],
)
def test_a_mistake_is_one_line_and_a_failure(arguments, message, capsys, private):
    assert main(arguments.split()) == 1
    error = capsys.readouterr().err
    assert message in error.splitlines()[-1]
    assert error.count("hybrid-bootstrap: error") == 1
    assert "scheduler" in arguments or (
        error.count("\n") == 1 and not list(private.rglob("*.json"))
    )


def test_every_profile_of_every_section_has_runs():
    for profile in PROFILES:
        plans = choose_plans([], profile, {})
        assert all(plan.specs for plan in plans if plan.section.name not in ("method", "claims"))
        assert profile == "quick" or len(plans) == len(SECTIONS)
        if profile in ("smoke", "quick"):
            assert {spec.dataset for plan in plans for spec in plan.specs} <= OFFLINE


def test_the_default_order_is_by_value():
    order = [(plan.section.name, plan.profile) for plan in choose_plans([], None, {})]
    assert [name for name, _ in order[:5]] == [
        "training-size",
        "mlp",
        "choosing-p",
        "masks",
        "gradients",
    ]
    assert (order[5], order[-5]) == (("benchmarks", "reduced"), ("benchmarks", "paper"))
    assert {name for name, _ in order} == set(SECTIONS) - {"method", "claims"}


def test_status_counts_a_scaled_down_plan_and_estimates_the_rest(capsys, private):
    assert main(f"train {TINY} -p dataset mnist-5k".split()) == 0
    assert len(list(private.glob("results/runs/*.json"))) == 2
    capsys.readouterr()
    assert main(["status", "--json"]) == 0
    rows = [row for row in json.loads(capsys.readouterr().out) if row["section"] == "training-size"]
    (mine,) = (row for row in rows if "-p epochs 1 " in row["arguments"])
    (quick,) = (row for row in rows if row["profile"] == "quick")
    assert (mine["profile"], mine["done"], mine["total"], mine["seconds_left"]) == (
        "custom",
        2,
        2,
        0,
    )
    assert (quick["done"], quick["seconds_left"] > 0) == (0, True)
    assert main(["status"]) == 0
    assert mine["arguments"] in capsys.readouterr().out


def test_own_images_under_a_standard_name_get_records_of_their_own(save_images, capsys):
    for seed, trained in ((0, 2), (0, 0), (1, 2)):
        save_images("mnist", shape=(32, 32, 3), classes=3, seed=seed)
        assert main(f"train {TINY}".split()) == 0
        assert capsys.readouterr().out.startswith(f"{trained} runs trained")
    assert not fullest_plan(SECTIONS["training-size"], workspace(None, None)[1]).digests


def test_fresh_trains_again_what_is_recorded_elsewhere(capsys):
    for options, trained in (("", 2), ("--out a", 0), ("--out b --fresh", 2)):
        assert main(f"train {TINY} -p dataset mnist-5k {options}".split()) == 0
        assert capsys.readouterr().out.startswith(f"{trained} runs trained")


def test_smoke_records_stay_out_of_results_and_out_of_the_paper(private, capsys):
    assert main(["train", "mlp", "--profile", "smoke"]) == 0
    assert not (private / "results").exists()
    assert main(["paper", "--out", "output/smoke"]) == 1
    assert "smoke records" in capsys.readouterr().err
    assert not list(private.rglob("*.pdf"))


@pytest.mark.parametrize(
    ("command", "unwanted"),
    [
        ("status", "torch numpy pandas matplotlib"),
        ("train mlp --profile smoke", "IPython papermill nbformat nbdev seaborn distributed"),
    ],
)
def test_commands_import_no_more_than_they_need(command, unwanted):
    code = f"import sys; from hybrid_bootstrap.cli import main; assert not main({command.split()}); print(*sys.modules)"
    modules = (
        subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1].split()
    )
    assert not set(unwanted.split()) & set(modules)

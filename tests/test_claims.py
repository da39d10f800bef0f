import json
from collections import Counter
from functools import cache

import numpy as np
import pandas as pd
import pytest

from hybrid_bootstrap.cli import main
from hybrid_bootstrap.common.files import SHIPPED
from hybrid_bootstrap.report import rules, sweeps
from hybrid_bootstrap.report.claims import Evidence, judge
from hybrid_bootstrap.report.statistics import Gap, gap_between, mean_ratio
from hybrid_bootstrap.runs.records import Store, packed
from hybrid_bootstrap.sections.catalogue import SECTIONS
from hybrid_bootstrap.sections.ledger import CLAIMS, ledger

pytestmark = pytest.mark.usefixtures("private")
WOBBLE = pd.Series([-0.1, 0.1, 0, 0.05, -0.05])


@pytest.mark.parametrize(
    ("rule", "holds", "fails", "borderline"),
    [
        (rules.lower, 9.5, 10.5, 10),
        (rules.higher, 10.5, 9.5, 10),
        (rules.much_lower, 8, 9.5, 9),
        (rules.much_higher, 12, 10.5, 11),
        (rules.no_higher, 10.5, 12, 11),
        (rules.similar, 10.5, 8, 9),
        (rules.number, 9.5, 12, 11),
    ],
)
def test_each_rule_can_hold_fail_and_stay_open(rule, holds, fails, borderline):
    verdicts = [rule("", value + WOBBLE, 10).verdict for value in (holds, fails, borderline)]
    assert verdicts == ["confirmed", "contradicted", "inconclusive"]
    assert rule("", holds + WOBBLE.shift(), 10).verdict == "inconclusive"  # a run diverged
    alone = "contradicted" if rule is rules.number else "inconclusive"
    assert rule("", pd.Series([fails]), 10).verdict == alone


def test_a_difference_needs_an_interval_and_pairs_are_used():
    assert rules.different("", 10 + WOBBLE, 10).verdict == "inconclusive"
    assert rules.different("", 12 + WOBBLE, 10).verdict == "confirmed"
    assert rules.lower("", pd.Series([1.0]), 10).verdict == "inconclusive"
    assert rules.lower("", pd.Series([1.0, 1.0]), 10).verdict == "inconclusive"
    assert rules.lower("", pd.Series([1.0, 1.0, 1.0]), 10).verdict == "confirmed"
    splits = pd.Series([10.0, 50, 20, 80, 30])
    assert rules.lower("", splits - 1 + WOBBLE, splits).verdict == "confirmed"


def test_no_gain_both_helps_and_does_not_help():
    cases = (10 + WOBBLE, 9.5 + WOBBLE, 10 + 30 * WOBBLE)
    verdicts = [rules.not_lower("", a, 10).verdict for a in cases]
    assert verdicts == ["confirmed", "contradicted", "inconclusive"]


def test_a_false_direction_is_rarely_confirmed():
    pairs = np.random.default_rng(0).normal(size=(400, 2, 3))
    verdicts = [rules.lower("", pd.Series(a), pd.Series(b)).verdict for a, b in pairs]
    assert 0.005 < verdicts.count("confirmed") / 400 < 0.05


def test_the_seeds_that_it_would_take_decide_four_times_in_five():
    needed = rules.lower("", Gap(9, 10, error=1.5 / np.sqrt(3), freedom=2, n=3)).needed
    draws = np.random.default_rng(0).normal(9, 1.5, (300, needed))
    verdicts = Counter(rules.lower("", pd.Series(a), 10).verdict for a in draws)
    assert 0.73 < verdicts["confirmed"] / 300 < 0.9


def test_more_splits_of_one_table_do_not_settle_a_small_gap():
    gaps = 9.95 + WOBBLE
    assert rules.lower("", gaps, 10).needed
    overlapping = rules.lower("", gaps, 10, test_share=1)
    assert (overlapping.verdict, overlapping.needed) == ("inconclusive", None)


def test_a_mean_of_ratios_covers_the_truth():
    random = np.random.default_rng(0)

    def experiment(scale, seeds):
        a, b = scale * random.normal(1, 0.05, (2, seeds))
        return Gap(a.mean(), b.mean(), np.std(a - b, ddof=1) / seeds**0.5, seeds - 1, seeds)

    means = (mean_ratio(experiment(2, 3), experiment(40, 3), experiment(1, 20)) for _ in range(800))
    assert 0.93 < np.mean([low < 0 < high for low, high in (m.interval for m in means)]) < 0.98


def test_a_level_is_judged_on_images_that_did_not_choose_it():
    """All levels are equally good, so the lowest error is luck."""
    random, levels = np.random.default_rng(0), np.arange(1, 4) / 3
    wrong = [(seed, level, random.random(400) < 0.2) for seed in range(300) for level in levels]
    rows = [{"seed": s, "level": u, "mistakes": packed(w)} for s, u, w in wrong]
    curve = sweeps.error_sweep(pd.DataFrame(rows))
    assert curve.within().min(axis=1).mean() < 18.7
    assert curve.best_error().mean() == pytest.approx(20, abs=0.35)


def test_a_diverged_run_does_not_bend_the_curve():
    levels = np.arange(1, 31) / 30
    errors = np.where(levels == 0.5, np.nan, 2.5 + (levels - 0.4) ** 2)
    curve = sweeps.error_sweep(pd.DataFrame({"seed": 0, "level": levels, "test_error": errors}))
    assert (*curve.best_level(), *curve.best_error()) == pytest.approx((0.4, 2.5), abs=0.04)


def test_only_single_runs_on_all_the_data_are_paired_by_image():
    def run(errors, per_class):
        wrong = packed(np.arange(1000) < errors)
        return pd.DataFrame(
            [{"seed": 0, "per_class": per_class, "test_error": errors / 10, "mistakes": wrong}]
        )

    assert gap_between(run(10, None), run(20, None)).interval[1] < 0
    assert np.isnan(gap_between(run(10, 4), run(20, 4)).error)


# Made-up records in the shape of the planned runs. A run's luck is 5% of its value, as in the small
# CNN's recorded runs. `shift` moves the truth: at 0 a claim is on the edge of its region.


def valley(level, best, wall):
    """An error that falls from 8% without noise to 2.5% at `best`, and doubles by `wall`."""
    falling = np.log(8 / 2.5) * max(1 - level / best, 0) ** 3
    rising = np.log(2) * (max(level - best, 0) / (wall - best)) ** 3
    return min(2.5 * np.exp(min(falling + rising, 9)), 90)


def figure_3(run, lower_best=1, sampled_cost=1, stretch=1.6, early_cost=1):
    scale = (lower_best if run["method"] == "hybrid" else 1) * (stretch if run["sampled"] else 1)
    error = valley(run["level"], 0.3 * scale, 0.55 * scale) * (
        sampled_cost if run["sampled"] else 1
    )
    return {"test_error": error, "early": error * (early_cost if run["level"] > 0.5 else 1)}


def figure_6(run, grid_low=1, best=0.45, grid_cost=1, inner=1, sphered=1):
    grid, low = run["mask"] != "basic", run["level"] <= 0.2
    error = valley(run["level"], best, best + 0.35)
    layers = np.array([0.12, 0.025, 0.02, 0.12] if run["sphered"] else [0.23, 0.14, 0.1, 0.15])
    layers[1:3] *= (sphered if run["sphered"] else inner) if grid else 1
    return {
        "holdout_error": error * (grid_low if grid and low else 1),
        "test_error": error * (grid_cost if grid else 1),
        "layers": layers,
    }


def figure_7(run, ratio=1, loss=1.5, corrupted=2):
    hybrid, n = run["method"] == "hybrid", run["per_class"]
    return {
        "test_error": 45 / n**0.57 * (ratio if hybrid else 1),
        "test_loss": (loss if hybrid else 3.5) / n ** (0.2 + 0.04 * np.log2(n)),
        "corrupted_error": corrupted,
    }


def one_arm(name):
    return lambda run, cost=1: {"test_error": 2.5 * (cost if run["arm"] == name else 1)}


@cache
def planned(section, seeds):
    plan = SECTIONS[section].plan("paper", {"seeds": seeds} if seeds else {})
    return plan, [
        spec.as_dict() | {"diverged": False, "arm": spec.arm, "role": spec.role}
        for spec in plan.specs
    ]


def made_up(section, seeds, truth, random, **settings):
    def row(run):
        values = truth(run, **settings)
        values = {name: value * random.lognormal(0, 0.05) for name, value in values.items()}
        if "layers" in values:  # these vary more
            values["correlations_after"] = {
                "median": values["layers"] * random.lognormal(0, 0.14, 4)
            }
        early = {"epoch": 100, "test_error": values.get("early"), "train_loss": 1}
        return {"test_loss": 1} | run | values | {"curve": [early]}

    plan, runs = planned(section, seeds)
    return {section: (plan, pd.DataFrame(map(row, runs)))}


def primary_verdicts(number, section, seeds, truth, settings, repeats):
    random = np.random.default_rng(number)
    records = (made_up(section, seeds, truth, random, **settings) for _ in range(repeats))
    tests = (CLAIMS[number - 1].test(Evidence(None, tables)) for tables in records)
    return Counter(next(comparisons).verdict for comparisons in tests)


CASES = [  # a claim and its records; settings under which it is true, on the edge, and false
    (3, "choosing-p", 1, figure_3, {"lower_best": 0.6}, {}, {"lower_best": 1.4}),
    (7, "choosing-p", 1, figure_3, {}, {"sampled_cost": 1.1}, {"sampled_cost": 1.25}),
    (8, "choosing-p", 1, figure_3, {}, {"stretch": 1.1}, {"stretch": 0.7}),
    (9, "choosing-p", 1, figure_3, {"early_cost": 1.3}, {}, {"early_cost": 0.7}),
    (15, "masks", 10, figure_6, {"grid_low": 0.85}, {}, {"grid_low": 1.2}),
    (16, "masks", 10, figure_6, {}, {"best": 0.262}, {"best": 0.12}),
    (17, "masks", 10, figure_6, {}, {"grid_cost": 1.1}, {"grid_cost": 1.2}),
    (18, "masks", 10, figure_6, {"inner": 0.8}, {}, {"inner": 1.25}),
    (19, "masks", 10, figure_6, {}, {"sphered": 1.533}, {"sphered": 2.2}),
    *[
        case
        for seeds in (1, 3)
        for case in (
            (20, "training-size", seeds, figure_7, {"ratio": 0.88}, {}, {"ratio": 1.12}),
            (21, "training-size", seeds, figure_7, {}, {"loss": np.log(10)}, {"loss": 3.5}),
            (22, "training-size", seeds, figure_7, {}, {"corrupted": 5}, {"corrupted": 8}),
        )
    ],
    (
        4,
        "ablations",
        5,
        one_arm("rescaled"),
        {"cost": 1.05},
        {"cost": 0.9},
        {"cost": 0.85},
    ),
    (5, "ablations", 5, one_arm("one partner"), {"cost": 1.15}, {}, {"cost": 0.85}),
    (6, "ablations", 5, one_arm("momentum 0.9"), {"cost": 1.15}, {}, {"cost": 0.85}),
    *[
        (
            number,
            "small-resnet",
            5,
            one_arm("hybrid between"),
            {"cost": 0.85},
            {},
            {"cost": 1.15},
        )
        for number in (26, 27, 29)
    ],
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"C{case[0]}, {case[2]} seeds")
def test_the_planned_runs_decide_a_claim_and_rarely_wrongly(case, monkeypatch):
    monkeypatch.setattr(Evidence, "has_full_scale", lambda self, section: False)
    true, edge, false = (primary_verdicts(*case[:4], settings, 8) for settings in case[4:])
    assert true["confirmed"] >= 5 and not true["contradicted"]
    assert edge["confirmed"] <= 1
    assert false["contradicted"] >= 5 and not false["confirmed"]


@pytest.mark.parametrize(("ratio", "verdict"), [(0.85, "confirmed"), (1.15, "contradicted")])
def test_the_first_claim_rests_on_three_experiments_with_one_seed_each(ratio, verdict, private):
    random = np.random.default_rng(0)
    hardness = random.normal(size=10_000)  # runs get mostly the same images wrong

    def with_mistakes(section, error):
        plan, runs = planned(section, 1)
        rows = []
        for run in runs:
            mean = error(run) * (ratio if run["method"] == "hybrid" else 1)
            luck = hardness + random.normal(0, 0.3, 10_000)
            wrong = luck > np.quantile(luck, 1 - min(mean * random.lognormal(0, 0.05), 90) / 100)
            rows.append(run | {"test_error": 100 * wrong.mean(), "mistakes": packed(wrong)})
        return {section: (plan, pd.DataFrame(rows))}

    tables = with_mistakes("choosing-p", lambda run: figure_3(run)["test_error"])
    tables |= with_mistakes("training-size", lambda run: figure_7(run)["test_error"])
    tables |= with_mistakes("mlp", lambda run: 1)
    row = judge(CLAIMS[0], Evidence(Store(private), tables))
    assert (row["verdict"], row["full_scale"], row["own_design"]) == (verdict, True, False)
    overs = [part["over"] for part in row["comparisons"]]
    assert overs == ["experiments", "sweeps", "sweeps", "test images"]


def test_one_sweep_covers_the_truth():
    random, levels = np.random.default_rng(0), np.arange(1, 11) / 20
    truth = np.array([valley(level, 0.45, 0.8) for level in levels])

    def gap():
        runs = truth * random.lognormal(0, 0.05, (2, 1, 1, 10)).repeat(2, axis=2)
        curves = (sweeps.sweep_of(levels, errors) for errors in runs)
        return sweeps.gap_along(lambda a, b: (a.mean(high=0.2), b.mean(high=0.2)), *curves)

    assert np.mean([low < 0 < high for low, high in (gap().interval for _ in range(300))]) > 0.92


def verdict_on_made_up_records(number, section, profile, metrics, folder):
    """`metrics` gives each spec's mean metrics. Seeds scatter around them."""
    store, random = Store(folder), np.random.default_rng(0)
    for spec in SECTIONS[section].plan(profile).specs:
        noisy = {name: value * random.uniform(0.99, 1.01) for name, value in metrics(spec).items()}
        store.put(spec, {"diverged": False, "metrics": noisy, "curve": [], "details": {}})
    return judge(CLAIMS[number - 1], Evidence(store))


@pytest.mark.parametrize(
    ("hybrid", "dropout", "verdict"),
    [
        (1, 3, "confirmed"),
        (3, 1, "contradicted"),
        (1, 2, "partly confirmed"),
        (np.log(10), 3, "inconclusive"),
    ],
)
def test_a_claim_follows_its_records(hybrid, dropout, verdict, private):
    losses = {"hybrid": hybrid, "dropout": dropout}
    row = verdict_on_made_up_records(
        21, "training-size", "reduced", lambda s: {"test_loss": losses[s.method]}, private
    )
    assert (row["verdict"], row["full_scale"], row["seeds"]) == (verdict, False, 3)


@pytest.mark.parametrize(
    ("profile", "hybrid", "verdict"),
    [
        ("paper", 0.0081, "partly confirmed"),
        ("paper", 0.012, "contradicted"),
        ("reduced", 0.0081, "not run"),
    ],
)
def test_only_the_full_scale_confirms_a_number(profile, hybrid, verdict, private):
    """One run of each arm, with no list of mistakes, cannot show that one beats the other."""

    def errors(spec):
        return {"test_error": hybrid if spec.method == "hybrid" else 0.0106}

    assert verdict_on_made_up_records(30, "mlp", profile, errors, private)["verdict"] == verdict


def test_table_1_is_judged_once_it_is_recorded(private):
    published = {"cifar10": (3.4, 4.13), "cifar100": (18.36, 20.1), "mnist": (0.3, 0.66)}
    store = Store(private)
    for spec in SECTIONS["benchmarks"].plan("paper").specs:
        hybrid, none = published[spec.dataset]
        error = {"hybrid": hybrid, "none": none, "dropout": 100 * spec.level}[spec.method] / 100
        details = {"mistakes": packed(np.arange(10_000) < 10_000 * error)}
        curve = [{"epoch": 200, "test_error": 1.5 * error + 0.001}]
        record = {"metrics": {"test_error": error}, "curve": curve, "details": details}
        store.put(spec, record | {"diverged": False})
    rows = [judge(claim, Evidence(store)) for claim in CLAIMS[22:28]]
    assert {(row["verdict"], row["full_scale"]) for row in rows} == {("confirmed", True)}


def test_a_stand_in_is_never_the_full_scale():
    truth = one_arm("hybrid between")
    tables = made_up("small-resnet", 5, truth, np.random.default_rng(0), cost=0.5)
    row = judge(CLAIMS[28], Evidence(None, tables))
    assert (row["verdict"], row["full_scale"], row["own_design"]) == ("confirmed", False, True)


@pytest.mark.parametrize(
    ("section", "profile", "numbers"),
    [
        ("choosing-p", "paper", (3, 7, 8, 9)),
        ("choosing-p", "reduced", (3, 7, 8)),
        ("masks", "paper", range(14, 20)),
        ("training-size", "paper", (20, 21, 22)),
        ("ablations", "reduced", (4, 5, 6, 10, 11)),
    ],
)
def test_diverged_runs_decide_nothing(section, profile, numbers, private):
    store = Store(private)
    for spec in SECTIONS[section].plan(profile).specs:
        store.put(spec, {"diverged": True, "metrics": {}, "curve": [], "details": {}})
    evidence = Evidence(store)
    verdicts = {n: judge(CLAIMS[n - 1], evidence)["verdict"] for n in numbers}
    assert set(verdicts.values()) <= {"inconclusive", "not run"}, verdicts


def test_the_command_gives_every_claim_a_row(capsys):
    assert main(["claims", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert [row["id"] for row in rows] == [f"C{number}" for number in range(1, 44)]
    assert all(row[key] for row in rows for key in ("claim", "published", "measured", "verdict"))
    assert {row["id"] for row in rows if row["verdict"] == "not testable"} <= {"C2", "C43"}
    assert all(row["reading"] for row in rows[2:30])
    for row in rows:
        parts = [part["verdict"] for part in row["comparisons"] if part["decides"]]
        assert bool(parts) == (row["verdict"] not in ("not run", "not testable"))
        assert (row["verdict"] == "confirmed") == (set(parts) == {"confirmed"})


def test_the_committed_ledger_is_that_of_the_records():
    published = (SHIPPED / "paper/generated/claims/ledger.md").read_text()
    for row in ledger(Store(SHIPPED / "results")):
        line = next(line for line in published.splitlines() if line.startswith(f"| {row['id']} "))
        deciding = [part for part in row["measured"].split("; ") if not part.startswith("also, ")]
        assert all(part in line for part in (row["verdict"], *deciding)), "run make publish"

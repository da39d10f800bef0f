"""Fine-tuning, with tiny models that need no download."""

import hashlib
import json
from dataclasses import replace

import numpy as np
import papermill
import pytest
import torch
from test_folders import fill
from transformers import BertConfig, BertModel, BertTokenizer

from hybrid_bootstrap.cli import main
from hybrid_bootstrap.common.errors import DataError
from hybrid_bootstrap.common.files import SHIPPED
from hybrid_bootstrap.networks.pretrained import examples, sentences
from hybrid_bootstrap.networks.pretrained.specs import FineTuning
from hybrid_bootstrap.networks.pretrained.training import fine_tune
from hybrid_bootstrap.runs.records import Store
from hybrid_bootstrap.runs.trainers import Limits
from hybrid_bootstrap.sections import fine_tuning
from hybrid_bootstrap.sections.workflow import starting_point

pytestmark = pytest.mark.usefixtures("private")
DIGITS = FineTuning("mnist-5k", per_class=1, test_per_class=2, backbone="test_resnet", side=32)
DIGITS = replace(DIGITS, draft=True, epochs=3, rate=0.01)


@pytest.fixture
def requests(private, monkeypatch):
    """A spec for a tiny BERT, on files laid out as CLINC150's."""
    words, random = [*"abcdefgh"], np.random.default_rng(0)
    pairs = [
        [" ".join(random.choice(words[4 * (n % 2) :][:4], 5 + n % 5)), f"intent{n % 2}"]
        for n in range(60)
    ]
    files = {"data_full.json": {"train": pairs[:40], "test": pairs[40:]}}
    files["domains.json"] = {"one": ["intent0"], "two": ["intent1"]}
    (private / "data/clinc").mkdir()
    for name, content in files.items():
        (private / "data/clinc" / name).write_text(text := json.dumps(content))
        monkeypatch.setitem(sentences.CHECKSUMS, name, hashlib.md5(text.encode()).hexdigest())
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    BertTokenizer(vocab={w: n for n, w in enumerate(vocabulary)}).save_pretrained(private / "bert")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    torch.manual_seed(0)
    BertModel(BertConfig(vocab_size=13, num_hidden_layers=3, **sizes)).save_pretrained("bert")
    yield FineTuning("clinc", per_class=6, backbone=str(private / "bert"), epochs=8, rate=0.01)
    sentences.load_sentences.cache_clear()


def metrics(spec):
    outcome = fine_tune(spec, Limits(None))
    assert outcome.error is None
    return outcome.record["metrics"]


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("data", ["images", "sentences"])
def test_each_arm_is_repeatable_and_differs_from_the_others(request, data, frozen):
    task = replace(
        DIGITS if data == "images" else request.getfixturevalue("requests"), frozen=frozen
    )
    arms = fine_tuning.arms_for(task, fine_tuning.RIVALS)
    specs = [task, *(fine_tuning.at_rung(task, arm, 5) for arm in arms)]
    specs += [replace(specs[-1], places=p) for p in fine_tuning.OTHER_PLACES if not frozen]
    losses = [metrics(spec)["train_loss"] for spec in specs]
    assert len(set(losses)) == len(specs)
    assert metrics(specs[-1])["train_loss"] == losses[-1]


def test_sentences_are_learned_and_no_noise_is_the_model_as_it_comes(requests):
    assert metrics(requests)["test_error"] == 0
    assert metrics(replace(DIGITS, method="hybrid")) == metrics(DIGITS)


def test_a_frozen_backbone_gives_each_draw_and_part_its_own_features():
    cpu, spec = torch.device("cpu"), replace(DIGITS, validation_per_class=1, test_per_class=1)
    parts = [
        (spec, "train"),
        (replace(spec, subset=1), "train"),
        (spec, "validation"),
        (spec, "test"),
    ]
    assert len({examples.features_of(*part, cpu).examples.tobytes() for part in parts}) == 4


def test_only_the_final_runs_meet_the_test_set_on_fresh_examples(private):
    runs = fine_tuning.section.plan("paper").runs_in(Store(private))
    final = [spec for spec in runs if spec.role == "final"]
    assert all(bool(spec.validation_per_class) != (spec.role == "final") for spec in runs)
    assert {spec.subset for spec in final} == set(range(1, 11))
    assert {spec.subset for spec in runs if spec.role == "tuning"} == {0}
    assert len(final) == 10 * (5 + 5 + 4 + 4)


def test_what_cannot_be_had_is_named(requests, private):
    assert (
        "could not load resnet81"
        in fine_tune(replace(DIGITS, backbone="resnet81"), Limits(None)).error
    )
    assert fine_tune(DIGITS, Limits(None, deadline=0)).record is None
    (private / "data/clinc/domains.json").write_text("{}")
    with pytest.raises(DataError, match=r"domains\.json differs"):
        sentences.load_sentences()


def test_a_folder_is_read_at_the_backbones_size_or_refused(private, capsys):
    folder = fill(private / "set", {"a": 24, "b": 30})
    profile, changes = starting_point(["fine-tuning"], None, {"dataset": folder}, None)
    assert (profile, changes["per_class"], changes["validation_per_class"]) == ("quick", 3, 6)
    spec = FineTuning(folder, per_class=3)
    part = examples.part_of(replace(spec, data_digest=spec.local_digest()), "train")
    assert part.examples.shape == (6, 96, 96, 3)
    assert main(["train", "fine-tuning", "-p", "dataset", folder, "-p", "per_class", "9"]) == 1
    assert "fewer than the 42 needed" in capsys.readouterr().err
    assert main(["train", "fine-tuning", "-p", "dataset", folder, "-p", "side", "2240"]) == 1
    assert "side must lie between" in capsys.readouterr().err
    assert not list(private.rglob("*-2240.npz"))


def test_the_tutorial_runs_with_an_untrained_backbone(private):
    given = {"backbone": "test_resnet", "pretrained": False, "epochs": 1}
    tutorial = SHIPPED / "nbs/tutorials/02_fine_tune_a_model.ipynb"
    done = papermill.execute_notebook(tutorial, None, given, progress_bar=False)
    assert "test log loss" in str([cell.get("outputs") for cell in done.cells])

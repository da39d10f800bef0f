import os
import re
import shutil
import subprocess
import sys

import nbformat
import pandas as pd
import pytest
import torch
from pypdf import PdfReader

from hybrid_bootstrap.common.errors import UserError
from hybrid_bootstrap.common.files import SHIPPED
from hybrid_bootstrap.report import build, drawing
from hybrid_bootstrap.report.findings import who_is_lower
from hybrid_bootstrap.report.folder import report_outputs
from hybrid_bootstrap.report.publish import DOCUMENTS, current_blocks, filled, parameters_cell
from hybrid_bootstrap.report.study import Study
from hybrid_bootstrap.runs.choice import fullest_plan
from hybrid_bootstrap.runs.executor import execute
from hybrid_bootstrap.runs.records import Store
from hybrid_bootstrap.sections.catalogue import SECTIONS

needs_tex = pytest.mark.skipif(not shutil.which("latexmk"), reason="TeX is not installed")
pytestmark = pytest.mark.usefixtures("private")


def text_of(pdf):
    return [" ".join(page.extract_text().split()) for page in PdfReader(pdf).pages]


@needs_tex
def test_an_installed_wheel_reproduces_from_any_folder(private):
    source, site = private / "source", private / "site"
    shutil.copytree(
        SHIPPED,
        source,
        ignore=shutil.ignore_patterns(".*", "output", "build", "data", "*.egg-info"),
    )
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
    ]
    subprocess.run([*pip, "--target", site, source], check=True, capture_output=True)
    shutil.rmtree(source)
    for notebook in ("sections/method", "compare/your-data"):
        assert (site / f"hybrid_bootstrap/shipped/nbs/{notebook}.ipynb").exists()
    assert len(list(site.rglob("runs/*.json"))) == len(list(SHIPPED.glob("results/runs/*.json")))

    out = private / "a {folder} & 100%"
    (private / "my_noise.py").write_text("def louder(x, p):\n    return x * (1 + p)\n")
    command = [
        sys.executable,
        site / "bin/hybrid-bootstrap",
        "reproduce",
        "--profile",
        "smoke",
        "--out",
        out,
        *("-p", "method", "my_noise:louder"),
    ]
    plain = {"NUMBA_CPU_NAME": "generic"}  # as on a processor that our convolutions do not cover
    env = os.environ | plain | {"PYTHONPATH": str(site)}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert f"Report: {out / 'paper.pdf'}" in done.stdout
    assert "Images per digit" in done.stdout
    pages = text_of(out / "paper.pdf")
    assert all("DRAFT" in page for page in pages)
    assert all(f"Figure {number}:" in " ".join(pages) for number in range(1, 11))
    executed = nbformat.read(out / "notebooks/mlp.ipynb", 4)
    assert executed.metadata.papermill.input_path.startswith(str(site))
    assert "for my_noise:louder. Over 2 training sets" in drawing.closing_text(
        "fair-comparison", out
    )
    for kept in ("paper/generated/mlp/stamp", "figures/mlp.pdf"):
        assert (site / "hybrid_bootstrap/shipped" / kept).exists()


def test_with_named_sections_only_those_are_drawn_again(private, monkeypatch):
    ran = []
    monkeypatch.setattr(
        build, "run_section", lambda name, *_: ran.append(name) or drawing.notebook_path(name)
    )
    monkeypatch.setattr(build, "as_html", lambda *_: "")
    monkeypatch.setattr(shutil, "which", lambda name: None)
    build.build_report(SECTIONS, private, Store(SHIPPED / "results"), {}, only=["method"])
    assert ran == ["method"], "run make publish"
    assert (private / "figures/mlp.pdf").read_bytes() == (SHIPPED / "figures/mlp.pdf").read_bytes()
    assert drawing.closing_text("mlp", private).startswith("Test error with the hybrid bootstrap")


def test_papermill_alone_trains_and_draws_a_section(private):
    settings = {
        "profile": "quick",
        "sizes": "1,2",
        "epochs": "1",
        "seeds": "1",
        "test_per_class": "5",
    }
    options = [word for pair in settings.items() for word in ("-p", *pair)]
    command = [
        sys.executable,
        "-m",
        "papermill",
        drawing.notebook_path("training-size"),
        "out.ipynb",
    ]
    subprocess.run([*command, *options], check=True, capture_output=True)
    out = private / "output" / "quick"
    assert len(list(out.glob("results/runs/*.json"))) == 4
    drawn = out / "latex/generated/training-size"
    assert "fewer or smaller runs than its full design" in (drawn / "training-size.tex").read_text()
    settings = (drawn / "facts.tex").read_text()
    assert "Profile quick, with changed settings" in settings
    assert "4 runs trained locally" in settings
    assert not PdfReader(out / "figures/training-size.pdf").pages[0].images


def test_a_failed_notebook_names_its_section_and_is_kept(private):
    plan = SECTIONS["mlp"].plan("smoke", {"dataset": "absent"})
    with pytest.raises(
        UserError, match=r"section mlp failed: unknown data set 'absent'.*mlp\.ipynb$"
    ):
        drawing.run_section("mlp", private, plan)
    assert "unknown data set" in (private / "notebooks/mlp.ipynb").read_text()


@needs_tex
def test_sections_without_records_say_not_run_and_a_bad_reference_fails(private):
    pdf = build.build_report(SECTIONS, private, Store(private / "nothing"), {})
    assert " ".join(text_of(pdf)).count("Not run.") == len(SECTIONS) - 3
    assert "Of its 8 runs, 8 are not recorded" in " ".join(text_of(pdf))
    with (private / "latex/sections/departures.tex").open("a") as file:
        file.write(r"See Figure~\ref{fig:absent}.")
    with pytest.raises(UserError, match=r"LaTeX failed .*undefined"):
        build.run_latexmk(private)


def test_without_tex_there_are_figures_html_and_the_line_that_installs_it(
    private, monkeypatch, caplog
):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    report_outputs(private).write("paper.pdf", "from an earlier build")
    page = build.build_report(
        {"method": SECTIONS["method"]}, private, Store(private / "nothing"), {}
    )
    assert "data:image/png" in page.read_text()
    assert (private / "figures/digits.pdf").exists()
    assert not (private / "paper.pdf").exists()
    assert "apt-get install" in caplog.text


@needs_tex
def test_a_users_text_stays_text_in_latex(private):
    text = r"my_set #1 & 50% <b> {x} $y$ \input{z} ~ ^ é 数"
    study = Study(SECTIONS["method"], None, private)
    study.finding("text", text)
    study.table(pd.DataFrame({text: ["[1]", "*"]}), "table", None, text)
    preamble = (SHIPPED / "paper/paper.tex").read_text().split(r"\generated{state}")[0]
    body = r"\begin{document}\generated{method/text}\generated{method/table}\end{document}"
    study.outputs.write("latex/paper.tex", preamble + body)
    (page,) = text_of(build.run_latexmk(private))
    assert page.replace(" ", "").count(r"#1&50%<b>{x}$y$\input{z}") == 3
    assert "[1]" in page


@pytest.mark.parametrize(
    ("hybrid", "dropout", "verdict"),
    [
        ([1, 1.1, 1.2], [2, 2.1, 2.2], "lower for hybrid bootstrap at"),
        ([2, 2.1, 2.2], [1, 1.1, 1.2], "lower for dropout at"),
        ([1, 2, 3], [3, 1, 4], "not distinguishable"),
        ([1], [2], "with no interval"),
        ([1, 1.1, float("nan")], [2, 2.1, 2.2], "not comparable"),
    ],
)
def test_a_finding_says_no_more_than_the_runs_support(hybrid, dropout, verdict):
    methods = ["hybrid"] * len(hybrid) + ["dropout"] * len(dropout)
    runs = pd.DataFrame({"n": 1, "arm": methods, "error": hybrid + dropout})
    runs["seed"] = runs.groupby("arm").cumcount()
    assert verdict in who_is_lower(runs, "error", "n", "n =")


@pytest.mark.parametrize(
    "name", [name for name, s in SECTIONS.items() if s.paper_runs and not s.shows_gaps]
)
def test_the_committed_report_and_notebooks_show_the_fullest_records(name, private):
    recorded = bool(fullest_plan(SECTIONS[name], Store(SHIPPED / "results")))
    cells = nbformat.read(drawing.notebook_path(name), 4).cells
    assert (SHIPPED / "paper/generated" / name).exists() == recorded, "run make publish"
    assert ("skip_exec: true" in cells[0].source) != recorded, "skip it only until it is recorded"
    if not recorded:
        return
    source = Study(SECTIONS[name], None, private).source
    shown = [
        output.get("data", {}).get("text/plain")
        for cell in cells
        for output in cell.get("outputs", [])
    ]
    assert source in shown, "run make publish"
    assert all(source in path.read_text() for path in SHIPPED.glob(f"paper/generated/{name}/*.md"))


def test_the_documents_quote_the_records():
    for path in DOCUMENTS:
        assert filled(path.read_text(), current_blocks()) == path.read_text(), "run make publish"


def test_prose_that_depends_on_a_result_agrees_with_the_records():
    def found(pattern, paths):
        return [match for path in paths for match in re.findall(pattern, path.read_text())]

    facts = dict(found(r"\\fact\{(.+?)\}\{(.*)\}", SHIPPED.glob("paper/generated/*/facts.tex")))
    prose = list(SHIPPED.glob("paper/sections/*.tex"))
    conditions = found(r"\\given\{(.+?)\}\{(.+?)\}", prose)
    conditions += found(r"<!-- given (\S+): (.+?) -->", DOCUMENTS)
    assert len(conditions) > 10
    assert [(name, facts.get(name)) for name, _ in conditions] == conditions, "reword the prose"
    assert set(found(r"\\measured\{(.+?)\}", prose)) <= set(facts)


def test_the_main_text_takes_twelve_pages_at_most_and_opens_with_the_findings():
    pages = text_of(SHIPPED / "paper/paper.pdf")
    assert next(n for n, page in enumerate(pages) if page.startswith("References")) <= 12
    assert all(part in pages[0] for part in ("For the method", "Against it", "Ten claims"))


def test_the_records_are_small_and_hold_no_draft():
    assert sum(path.stat().st_size for path in SHIPPED.glob("results/*/*.json")) < 10e6
    assert not any(record["spec"]["draft"] for record in Store(SHIPPED / "results").all("runs"))


@pytest.mark.parametrize("name", ["masks", "gradients", "mlp"])
def test_a_section_is_drawn_though_its_runs_diverged(name, private, monkeypatch):
    plan, store = SECTIONS[name].plan("smoke"), Store(private / "results")
    with monkeypatch.context() as patch:
        patch.setattr("torch.get_num_threads", lambda: 1)
        patch.setattr("hybrid_bootstrap.networks.batches.Batches.batch", not_a_number)
        execute(plan.specs, store)
    drawing.run_section(name, private, plan)
    caption = (private / "latex/generated" / name / f"{name}.tex").read_text()
    assert f"{len(plan.specs)} diverged" in caption


def not_a_number(data, rows):
    return torch.full((len(rows), *data.shape), torch.nan), data.labels["train"][rows[:, 0]]


@pytest.mark.parametrize("page", ["README.md", "docs/layers.md"])
def test_the_code_in_the_documents_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", (SHIPPED / page).read_text(), flags=re.DOTALL)
    names = {}
    exec("\n".join(blocks), names)
    assert names["logits"].isfinite().all()
    assert "HybridBootstrap" in repr(names["encoder"])


def test_the_code_for_tables_runs():
    page, names = (SHIPPED / "docs/tabular.md").read_text(), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, flags=re.DOTALL)), names)
    assert names["model"].score(names["X"][300:], names["y"][300:]) > 0.3
    assert len(names["X2"]) == 2 * names["rows"]


def test_links_in_the_documents_lead_somewhere():
    for page in DOCUMENTS:
        links = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
        assert [link for link in links if not (page.parent / link).exists()] == []


def test_each_notebook_declares_its_sections_settings():
    for name, section in SECTIONS.items():
        cells = nbformat.read(drawing.notebook_path(name), 4).cells
        (declared,) = (
            cell.source for cell in cells if "parameters" in cell.metadata.get("tags", ())
        )
        assert declared == parameters_cell(section), "run make export"


def test_links_in_the_notebooks_lead_somewhere_and_no_cell_is_long():
    for path in SHIPPED.glob("nbs/**/*.ipynb"):
        for cell in nbformat.read(path, 4).cells:
            if cell.cell_type == "code":
                assert len(cell.source.splitlines()) <= 60, path
            else:
                links = re.findall(r"\]\((?!http|#)([\w./-]+\.\w+)", cell.source)
                assert [link for link in links if not (path.parent / link).exists()] == [], path

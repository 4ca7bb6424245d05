"""Imports run one way, and the docs keep up with the code."""

import ast
import re
import runpy
import subprocess
import sys

import pytest
from helpers import ROOT

import planlens as pl

ORDER = re.findall(
    r"\w+",
    """version errors hashing files layers progress stats episodes environments conditions storage pairing prompts
    report probes models edits primitives agents companion integrations analyses cli __main__""",
)


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def test_imports_run_one_way():
    for path in (ROOT / "planlens").rglob("*.py"):
        own = path.relative_to(ROOT).with_suffix("").parts[1]
        for package, *inner in imports(path) if own != "__init__" else ():
            assert package not in ("nnsight", "transformer_lens") or own == "models", path
            if package == "planlens":
                assert ORDER.index(inner[0] if inner else "cli") <= ORDER.index(own), (path, inner)


def test_nothing_above_the_primitives_builds_a_tree_or_runs_a_model_itself():
    above = [
        path for name in ORDER[ORDER.index("primitives") + 1 :] for path in (ROOT / "planlens" / name).rglob("*.py")
    ]
    assert len(above) > 40
    for path in [*above, *(ROOT / "recipes").glob("*.py")]:
        names = {parts[-1] for parts in imports(path)}
        assert not names & {"Tree", "Prompt", "Mark", "Change", "Reading", "fold"}, path
        assert not re.search(r"\bmodel\.(run|read|generate)\(", path.read_text()), path


def test_recipes_use_public_names_only():
    for path in (ROOT / "recipes").glob("*.py"):
        assert [parts for parts in imports(path) if parts[0] == "planlens" and len(parts) > 1] == [], path
        assert set(re.findall(r"\bpl\.(\w+)", path.read_text())) <= set(pl.__all__), path


def test_opening_a_saved_result_loads_neither_torch_nor_transformers():
    script = """
import sys, planlens as pl
pl.decay(pl.load_run("run")), pl.load_run("run").notes
pl.load_stress("stress").summary, pl.load_stress("offline").notes
pl.load_probe("probe.safetensors"), pl.load_activations("activations.safetensors"), pl.LifetimePolicy({})
print(sorted({"torch", "transformers"} & sys.modules.keys()))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT / "tests/stored/v1", text=True)
    assert printed.strip() == "[]"


def test_the_reference_is_current_and_names_everything():
    text = (ROOT / "docs/reference.md").read_text()
    assert text == runpy.run_path(str(ROOT / "docs/make_reference.py"))["reference"](), "run docs/make_reference.py"
    assert sorted(re.findall(r"^- `(\w+)", text, re.MULTILINE)) == pl.__all__


def test_the_docs_links_lead_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], (
                page,
                anchor,
            )


def test_the_tutorial_runs_on_a_real_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    tutorial = (ROOT / "docs/tutorial.md").read_text()  # test_endpoint.py runs the rest, which needs a server
    for block in re.findall(r"```python\n(.*?)```", tutorial.partition("## Trim")[0], re.DOTALL):
        exec(block, names)
    assert (tmp_path / "replay/report.html").exists() and len(names["result"].compare()) == 1
    assert [check.status in ("ON_TRACK", "DEGRADED") and not check.fault for check in names["watch"].log] == [True] * 3


def test_the_example_study_runs_in_public_names_on_a_real_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    study = re.findall(r"```python\n(.*?)```", (ROOT / "docs/prompts.md").read_text(), re.DOTALL)[0]
    assert not re.search(r"from planlens|\._", study)
    names = {}
    exec(study, names)
    assert (tmp_path / "task-study/report.html").exists()
    assert (names["by_step"][["distance", "kl", "attention"]] > 0).all(axis=None)


def test_the_circuits_page_runs_on_a_real_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/circuits.md").read_text(), re.DOTALL):
        exec(block, names)
    assert names["clamped"]["logprob"].item() != pytest.approx(names["plain"]["logprob"].item(), abs=1e-3)
    assert names["feature_after"] == pytest.approx(names["LEVEL"], rel=1e-3)
    assert (tmp_path / "sweep/report.html").exists()

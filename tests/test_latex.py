"""Tables as LaTeX."""

import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT

import planlens as pl

V1 = ROOT / "tests/stored/v1"
CURVE = pd.DataFrame(
    {
        "offset": [-1, 1, 2, 3],
        "mean": [0.05312, 0.5, 0.25, 0.125],
        "low": [-0.0472, np.nan, np.nan, np.nan],
        "high": [0.061, np.nan, np.nan, np.nan],
        "withheld": ["", "under 5% of tasks", "one task", "under 5% of tasks"],
    }
)
TEXTS = {
    r"\input{x}": r"\textbackslash{}input\{x\}",
    "a_b & 5% #1 $": r"a\_b \& 5\% \#1 \$",
    "[1] *": "{[}1{]} {*}",
    "<|end|>": r"\textless{}\textbar{}end\textbar{}\textgreater{}",
    "^^5c~": r"\textasciicircum{}\textasciicircum{}5c\textasciitilde{}",
    "a\n\nb": r"a\textbackslash{}n\textbackslash{}nb",
    "--flag": "-{}-flag",
    "τ ≥ 1": r"$\tau$ $\geq$ 1",
}


def rows_of(source):
    """The cells of each row, the headings first."""
    return [line.removesuffix(r" \\").split(" & ") for line in source.splitlines() if line.endswith(r" \\")]


def stored_tables():
    results = [pl.load_run(V1 / "run"), pl.load_stress(V1 / "stress"), pl.load_stress(V1 / "offline")]
    return [table for result in results for table in result.tables.values()]


def test_an_interval_joins_its_value_and_a_withheld_one_gets_a_note():
    source = pl.to_latex(CURVE)
    assert rows_of(source) == [
        ["offset", "mean"],
        ["$-1$", "$0.0531$ ($-0.0472$ to $0.0610$)"],
        ["$1$", r"$0.500$\textsuperscript{a}"],
        ["$2$", r"$0.250$\textsuperscript{b}"],
        ["$3$", r"$0.125$\textsuperscript{a}"],
    ]
    assert source.count(r"\textsuperscript{a} No interval: under 5\% of tasks.") == 1
    assert r"\textsuperscript{b} No interval: one task." in source


def test_a_missing_interval_is_marked_even_with_no_reason():
    assert r"\textsuperscript{a} No interval." in pl.to_latex(CURVE.drop(columns="withheld"))


def test_the_bounded_column_can_be_named():
    reordered = CURVE[["mean", "offset", "low", "high"]]
    with pytest.raises(pl.PlanlensError, match="name it with value="):
        pl.to_latex(reordered)
    assert rows_of(pl.to_latex(reordered, value="mean", digits=1))[1] == ["$0.05$ ($-0.05$ to $0.06$)", "$-1$"]


def test_numbers():
    table = pd.DataFrame({"x": [1.234e-7, 12345.6, 999.9, -np.inf, np.nan], "count": [1, 2, 3, 4, None]})
    assert rows_of(pl.to_latex(table))[1:] == [
        [r"$1.23 \times 10^{-7}$", "$1$"],
        ["$12346$", "$2$"],
        ["$1000$", "$3$"],
        [r"$-\infty$", "$4$"],
        ["--", "--"],
    ]


@pytest.mark.parametrize(("text", "escaped"), TEXTS.items())
def test_text_stays_text_in_cells_headings_notes_and_the_caption(text, escaped):
    table = pd.DataFrame({text: [text], "mean": 0.5, "low": np.nan, "high": np.nan, "withheld": text})
    assert pl.to_latex(table, caption=text).count(escaped) == 4


def test_an_index_is_kept_only_if_it_means_something():
    assert rows_of(pl.to_latex(CURVE.set_index("offset"))) == rows_of(pl.to_latex(CURVE))
    assert rows_of(pl.to_latex(CURVE.iloc[[2, 0]]))[0] == ["offset", "mean"]
    assert rows_of(pl.to_latex(pd.DataFrame({"n": [1]}, index=["strip"])))[1] == ["strip", "$1$"]
    grouped = CURVE.groupby("offset")[["mean"]].agg(["min", "max"])
    assert rows_of(pl.to_latex(grouped))[0] == ["offset", "mean min", "mean max"]
    assert rows_of(pl.to_latex(CURVE.iloc[:0])) == [["offset", "mean"]]


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ({"a": [1]}, {}, "give a DataFrame"),
        (CURVE, {"value": "median"}, "must name the column"),
        (CURVE, {"digits": 0}, "at least 1"),
        (CURVE, {"label": r"a}\input{x"}, "may hold only"),
        (CURVE[["mean", "mean"]], {}, "several columns named 'mean'"),
    ],
)
def test_bad_arguments(table, options, message):
    with pytest.raises(pl.PlanlensError, match=message):
        pl.to_latex(table, **options)


def test_every_table_of_the_stored_results_keeps_its_rows():
    for table in stored_tables():
        headings, *rows = rows_of(pl.to_latex(table))
        assert len(rows) == len(table)
        assert "low" not in headings


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_the_source_compiles(tmp_path):
    tables = [pl.to_latex(table) for table in [pd.DataFrame({"text": list(TEXTS)}), *stored_tables()]]
    tables.append(pl.to_latex(CURVE, caption=" ".join(TEXTS), label="tab:my_curve"))
    opening = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "paper.tex").write_text("\n".join([opening, *tables, r"\end{document}"]), encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    compiled = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace", check=False)
    assert compiled.returncode == 0, compiled.stdout

"""A table as LaTeX, with each interval in its value's cell."""

import math
import re
import string
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_bool_dtype, is_float_dtype, is_integer_dtype, is_numeric_dtype, is_scalar

from planlens.errors import PlanlensError

_MISSING = "--"
# pandas' own escaping misses some: `<` prints as `¡`, and a `[` or `*` that starts a row is read as part of `\\`.
_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: "{" + character + "}" for character in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\textasciigrave{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}"}
    | {"−": "$-$", "≤": r"$\leq$", "≥": r"$\geq$", "α": r"$\alpha$", "τ": r"$\tau$", "Δ": r"$\Delta$"}
)


def to_latex(
    table: pd.DataFrame,
    *,
    value: str | None = None,
    digits: int = 3,
    caption: str | None = None,
    label: str | None = None,
) -> str:
    """A table as LaTeX source for the `booktabs` package, with each interval in its value's cell.

    Where an interval is withheld, the value gets a letter, and a note under the table gives the reason.
    All text is escaped. The index is left out, unless it has a name or holds labels.

    Args:
        value: The column that `low` and `high` bound. By default it is the one just before them, as in every result.
        digits: The significant digits of a fraction.
        caption, label: With either, the table is put in a `table` environment.
    """
    if not isinstance(table, pd.DataFrame):
        raise PlanlensError(
            f"give a DataFrame, such as pl.decay(run) or one of a result's .tables, not a {type(table).__name__}"
        )
    if not (isinstance(digits, Integral) and digits >= 1):
        raise PlanlensError(f"digits must be a whole number of at least 1, not {digits!r}")
    if label is not None and not re.fullmatch(r"[\w:./-]+", label, re.ASCII):
        raise PlanlensError(f"the label {label!r} may hold only letters, digits and _ : . / -, as in 'tab:decay'")

    table = _flat(table)
    value = _bounded_column(table, value)
    cells = pd.DataFrame({name: _cells(column, digits) for name, column in table.items()}, dtype=object)
    notes: list[str] = []
    if value is not None:
        cells[value], notes = _with_intervals(table, value, digits)
        cells = cells.drop(columns=["low", "high", "withheld"], errors="ignore")
    is_number = [is_numeric_dtype(table[name]) and not is_bool_dtype(table[name]) for name in cells]
    writer = cells.rename(columns=_text).style.hide(axis="index").format(str)
    source = writer.to_latex(
        column_format="".join("r" if number else "l" for number in is_number),
        hrules=True,
        caption=caption and _text(caption),
        label=label,
        position_float="centering" if caption or label else None,
    )
    under = "".join(f"\\par\\smallskip{{\\footnotesize {note}\\par}}\n" for note in notes)
    return source.replace("\\end{tabular}\n", "\\end{tabular}\n" + under)


def _flat(table: pd.DataFrame) -> pd.DataFrame:
    """The table with one text for each heading, and with an index that means something as its first columns."""
    only_counts_rows = table.index.names == [None] and (is_integer_dtype(table.index) or not len(table))
    if table.index.names == [None]:
        table = table.rename_axis(index="")
    table = table.reset_index(drop=only_counts_rows, allow_duplicates=True)
    headings = [" ".join(map(str, name)).strip() if isinstance(name, tuple) else str(name) for name in table]
    if not headings:
        raise PlanlensError("this table has no columns: give another")
    if repeated := [name for name in headings if headings.count(name) > 1]:
        raise PlanlensError(f"the table has several columns named {repeated[0]!r}: rename or drop all but one")
    return table.set_axis(headings, axis="columns").infer_objects()


def _bounded_column(table: pd.DataFrame, value: str | None) -> str | None:
    """The column that `low` and `high` bound, if the table has them."""
    names = list(table)
    has_interval = "low" in names and "high" in names
    if value is not None:
        if not has_interval or value not in names or value in ("low", "high", "withheld"):
            raise PlanlensError(f"value={value!r} must name the column that low and high bound: the table has {names}")
        return value
    if not has_interval:
        return None
    place = names.index("low")
    if place > 0 and names.index("high") == place + 1:
        before = names[place - 1]
        if is_float_dtype(table[before]) or table[before].isna().all():
            return before
    raise PlanlensError("cannot tell which column low and high bound: put it just before them, or name it with value=")


def _with_intervals(table: pd.DataFrame, value: str, digits: int) -> tuple[list[str], list[str]]:
    """The cells of the column `value`, and a note for each reason that an interval is missing."""
    reasons = table["withheld"].fillna("") if "withheld" in table else [""] * len(table)
    marks: dict[str, str] = {}  # by the note's text
    cells = []
    for estimate, low, high, reason in zip(table[value], table["low"], table["high"], reasons, strict=True):
        cell = _cell(estimate, digits)
        if pd.notna(low) and pd.notna(high):
            cell += f" ({_cell(low, digits)} to {_cell(high, digits)})"
        elif reason or pd.notna(estimate):
            note = f"No interval: {str(reason).removesuffix('.')}." if reason else "No interval."
            cell += marks.setdefault(note, _mark(len(marks)))
        cells.append(cell)
    return cells, [f"{mark} {_text(note)}" for note, mark in marks.items()]


def _mark(number: int) -> str:
    """a to z, then aa, bb and so on."""
    rounds, place = divmod(number, len(string.ascii_lowercase))
    return f"\\textsuperscript{{{string.ascii_lowercase[place] * (rounds + 1)}}}"


def _cells(column: pd.Series, digits: int) -> list[str]:
    """pandas keeps counts as floats where one is missing, so a column of whole numbers gets no decimals."""
    is_whole = is_float_dtype(column) and column.dropna().map(float.is_integer).all()
    return [_cell(int(cell) if is_whole and pd.notna(cell) else cell, digits) for cell in column]


def _cell(cell: Any, digits: int) -> str:
    if is_scalar(cell) and pd.isna(cell):
        return _MISSING
    if isinstance(cell, float | np.floating):
        return f"${_fraction(float(cell), digits)}$"
    if isinstance(cell, Integral) and not isinstance(cell, bool):
        return f"${cell}$"
    if isinstance(cell, str) and re.fullmatch(r"\S+\n\(\S+ to \S+\)", cell):  # as in a probe's `table()`
        return _text(cell.replace("\n", " "))
    return _text(cell)


def _fraction(number: float, digits: int) -> str:
    if math.isinf(number):
        return r"\infty" if number > 0 else r"-\infty"
    if number == 0:
        return "0"
    mantissa, _, exponent = f"{number:#.{digits}g}".partition("e")
    mantissa = mantissa.removesuffix(".")
    if not exponent:
        return mantissa
    return f"{number:.0f}" if int(exponent) > 0 else rf"{mantissa} \times 10^{{{int(exponent)}}}"


def _text(text: object) -> str:
    """Control characters are spelled out, so that a token that is a line break shows as `\\n`."""
    visible = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in str(text))
    return re.sub(r"([-',])(?=\1)", r"\1{}", visible.translate(_ESCAPES))  # TeX would join `--` into one dash

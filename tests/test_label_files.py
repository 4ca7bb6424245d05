"""Label files as spreadsheets save them give the clean file's labels, or a message that names the cause."""

import numpy as np
import pandas as pd
import pytest

import planlens as pl
from planlens.analyses.companions.label_files import given_labels

INDEX = pd.MultiIndex.from_product([["é1", "7"], [0, 1]])
CLEAN = "episode,step,label\né1,0,0\né1,1,1\n7,0,\n7,1,1\n"
LABELS = [0, 1, np.nan, 1]


def read(tmp_path, content):
    path = tmp_path / "labels.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return given_labels(path, INDEX).tolist()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        f'Labels by episode; "March\n,,\n\n{CLEAN}',
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("episode,step,label", " Episode , STEP ,Label\u00a0"),
        CLEAN.replace("\n", "\n,,\n\n"),
        CLEAN.replace("\n", ",,,\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN + "episode,step,label\n",
        f"```csv\n{CLEAN}```\n",
        CLEAN.replace("é", "e\u0301"),
        CLEAN.replace("7,1,1", "7E+00,1.00E+00,1"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        "episode,step,label\né1,0.0,0.0\né1,1.00,1.0\n7.0,0,N/A\n7.0,1,1\n",
        "episode;step;label\né1;0,0;No\né1;1,0;YES\n7;0\n7;1;TRUE\n",
        'note,label,step,episode\n"a, b\nc",On track,0, é1\n,looping,1,é1\nonly a note,,,\n,y,1,\'7\n',
    ],
)
def test_a_saved_sheet_reads_as_the_clean_file(content, tmp_path):
    np.testing.assert_array_equal(read(tmp_path, content), LABELS)


def test_a_dataframe_whose_numbers_became_floats():
    table = pd.DataFrame({"Episode": ["é1", "é1", 7.0, None], "Step": [0, 1, 1, None], "Label": [False, True, 1, None]})
    np.testing.assert_array_equal(given_labels(table, INDEX), LABELS)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\nepisode,turn,label\n", "no row names all three columns.*episode,turn,label"),
        ("", "no row names"),
        ("episode,step,label,Label\n", "2 columns named 'label'"),
        (f"Title\n{CLEAN}Total,,2\n", "line 7.*no episode 'Total'"),
        (CLEAN.replace("é1,1", ",1"), "line 3.*merged cell"),
        (CLEAN.replace("é1,1", "é1,1.5"), "'1.5' is not a whole number"),
        (CLEAN.replace("é1,1", "é1,1.000"), "'1.000' is not a whole number"),
        (CLEAN.replace("é1,1", "é1,2"), "no step 2.*count from 0"),
        (CLEAN.replace("é1,1,1", "é1,1,0.7"), "cannot read the label '0.7'"),
        (CLEAN + "7,1.0,0\n", "twice"),
        (CLEAN.replace("é1,0,0", 'é1,0,0,"a note'), "line 2.*quotes"),
        (CLEAN.encode("cp1252"), "line 2.*Save the file as UTF-8"),
        (b"PK\x03\x04", "save the sheet of labels as CSV"),
    ],
)
def test_a_sheet_that_is_unclear_is_refused_with_the_cause(content, message, tmp_path):
    with pytest.raises(pl.PlanlensError, match=message):
        read(tmp_path, content)

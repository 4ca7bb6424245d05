import subprocess

import pandas as pd
import pytest
from helpers import ROOT


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_replay_runs_outside_the_checkout(request, install, folder, tmp_path, source):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    command = install(request.getfixturevalue("wheel") if source == "wheel" else f"git+{ROOT.as_uri()}")
    subprocess.run([command, "replay", "--model", folder, "--out", "out", "--limit", "2"], cwd=tmp_path, check=True)
    assert set(pd.read_csv(tmp_path / "out/signal.csv")["condition"]) == {"strip", "filler", "shuffle", "swap"}
    assert "A script generated them" in (tmp_path / "out/report.html").read_text()

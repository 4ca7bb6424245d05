"""Converting JSON Lines files of real tool-calling episodes, of 50 MB and of 500 MB, each in a process of its own."""

import itertools
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import common


def main() -> None:
    files = sorted((common.DATA / "transcripts" / "openai-chat").glob("*.json"))
    records, lines = [record for file in files for record in json.loads(file.read_text())], []
    with tempfile.TemporaryDirectory() as folder:
        log, out = Path(folder, "log.jsonl"), Path(folder, "out.jsonl")
        for megabytes in (50, 500):
            with log.open("w") as file:
                for record in itertools.takewhile(lambda _: file.tell() < megabytes * 1e6, itertools.cycle(records)):  # noqa: B023
                    file.write(json.dumps(record) + "\n")
            # A small parent of its own, since a child's peak counts what its parent held when it started.
            command = [sys.executable, "-m", "planlens", "convert", str(log), "--out", str(out), "--overwrite"]
            script = f"import resource, subprocess; subprocess.run({command}, check=True)"
            script += f"; print(resource.getrusage({resource.RUSAGE_CHILDREN}).ru_maxrss)"
            seconds, said = common.timed(lambda: subprocess.check_output([sys.executable, "-c", script], text=True))  # noqa: B023
            peak = int(said.split()[-1]) / (1e6 if sys.platform == "darwin" else 1e3)
            lines.append({"MB": megabytes, "seconds": seconds, "MB a second": megabytes / seconds, "peak MB": peak})
    common.show(lines)


if __name__ == "__main__":
    main()

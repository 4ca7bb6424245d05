"""Replay with the weights streamed, beside the resident model and beside Accelerate's disk offload.

    python benchmarks/streaming.py [MODEL [MEMORY [EPISODES]]]

Each runs in a process of its own, on the example episodes under `strip`. Times leave out loading and the self-check.
Memory is the peak of the process's anonymous memory, which leaves out the files' pages, so this needs Linux.
"""

import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import common
import numpy as np
from transformers import AutoModelForCausalLM

import planlens as pl

WAYS = ("streamed", "resident", "Accelerate's disk offload")


def watch_memory(peak: list[float]) -> None:
    while True:
        kilobytes = int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0])
        peak[0] = max(peak[0], kilobytes * 1024 / 1e9)
        time.sleep(0.02)


def one(name: str, memory: str, episodes: str, way: str) -> dict[str, Any]:
    peak = [0.0]
    threading.Thread(target=watch_memory, args=(peak,), daemon=True).start()
    with tempfile.TemporaryDirectory() as folder:
        if way in WAYS[:2]:
            model = pl.load_model(name, device="cpu", memory=memory if way == "streamed" else None)
        else:
            placement = {"device_map": "auto", "max_memory": {"cpu": memory}, "offload_folder": folder}
            model = pl.load_model(AutoModelForCausalLM.from_pretrained(name, dtype="float32", **placement))
        start = time.process_time()
        seconds, run = common.timed(lambda: pl.replay(model, pl.example_episodes(int(episodes)), conditions=["strip"]))
    line = {"way": way, "seconds": seconds, "CPU seconds": time.process_time() - start, "peak GB": peak[0]}
    return line | {"distances": run.signal["distance"].tolist()}


def main(name: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct", memory: str = "1GB", episodes: str = "10") -> None:
    lines = []
    for way in WAYS:
        lines.append(json.loads(subprocess.check_output([sys.executable, __file__, name, memory, episodes, way])))
        print(f"{way}: {lines[-1]['seconds']:.1f} s, {lines[-1]['peak GB']:.2f} GB", flush=True)
    resident = lines[1].copy()
    for line in lines:
        # A time counts only if the distances are the same.
        np.testing.assert_allclose(line.pop("distances"), resident["distances"], atol=1e-6, rtol=1e-3)
        line["times the resident's"] = line["seconds"] / resident["seconds"]
    common.show(lines)
    print("Targets for 1.7B in 1GB: at most 1.3 times as long as the resident model, in under 2.5 GB.")


if __name__ == "__main__":
    if len(sys.argv) == 5:
        print(json.dumps(one(*sys.argv[1:])))
    else:
        main(*sys.argv[1:])

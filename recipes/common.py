"""The command line that every recipe shares."""

import argparse
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import planlens as pl

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", help="your transcripts; with none, the generated example episodes")
    parser.add_argument("--out", type=Path, required=True, help="the folder for summary.json and report.html")
    parser.add_argument("--quick", action="store_true", help="a few episodes only")
    parser.add_argument("--model", default=SMALL_MODEL, help="a Hugging Face name or a folder")
    parser.add_argument("--remote", action="store_true", help="run the model on NDIF")
    parser.add_argument("--dtype", help="the precision of a local model; float32 by default")
    parser.add_argument("--device-map", help="such as auto, for several GPUs")
    parser.add_argument("--layers", help="such as 5,15 or paper; every block by default")
    parser.add_argument("--limit", type=int, help="use only the first episodes")
    parser.add_argument("--plan", help="tag:NAME, step:N, regex:PATTERN or first-thought")
    parser.add_argument("--guard-after", type=int, default=2, help="steps before the guard (default 2)")
    parser.add_argument("--in-turn", action="store_true", help="leave each plan where it is, with no guard")
    return parser


def model(args: argparse.Namespace, name: str | None = None) -> object:
    options = {"remote": args.remote, "dtype": args.dtype, "device_map": args.device_map}
    return pl.load_model(name or args.model, lazy=True, **options)


def episodes(files: list[str], examples: int, domain: str = "household") -> list[pl.Episode]:
    return pl.read_episodes(files) if files else pl.example_episodes(examples, domain, guard=False)


def replay_options(args: argparse.Namespace, quick_limit: int) -> dict[str, object]:
    return {
        "layers": args.layers,
        "plan": args.plan,
        "guard_after": None if args.in_turn else args.guard_after,
        "limit": args.limit or (quick_limit if args.quick else None),
    }


def run(main: Callable[[argparse.Namespace], None], parser: argparse.ArgumentParser) -> None:
    args = parser.parse_args()
    warnings.formatwarning = lambda message, *where, **more: f"note: {message}\n"
    try:
        main(args)
    except pl.PlanlensError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    print(f"Report: {args.out / 'report.html'}")

"""All of "Plans Don't Persist" with planlens's controls, on one page with the paper's figures beside yours.

python recipes/paper.py --out out/try --quick
python recipes/paper.py --model meta-llama/Llama-3.1-70B-Instruct --remote \\
    --questions hotpot_dev_distractor_v1.json --out out/70b
python recipes/paper.py --model HuggingFaceTB/SmolLM3-3B --env textcraft --no-thinking --out out/3b

The model plays ALFWorld or TextCraft, and HotpotQA. It writes its own plan when asked, and replays its own episodes.
Add --dry-run to see the cost first. If a run stops, give the same command again and it resumes.
Where ALFWorld or HotpotQA is missing, generated tasks stand in for it, and the page says so.
"""

import argparse

import common
from papers import costs, plans_figures
from papers.plans_parts import decay, heads, other, probe, steering, transfer
from papers.plans_proxy import proxy
from papers.plans_stress import POLICIES, offline, stress
from papers.plans_study import CONDITIONS, Study
from papers.plans_thinking import reasoning
from papers.side_by_side import SideBySide

import planlens as pl

PARTS = {
    part.__name__: part for part in (decay, probe, transfer, reasoning, other, heads, steering, stress, offline, proxy)
}


def main(args: argparse.Namespace) -> None:
    study = Study(args)
    if args.dry_run:
        dry_run(study)
        return

    # Every part needs this replay, so an error up to here ends the run.
    run = study.run
    table, plots, failed = SideBySide(plans_figures.FIGURES), {}, {}
    for name, part in PARTS.items():
        if name not in args.only:
            table.leave_out_rest(name, "left out by --only")
            continue
        try:
            plots[name] = part(study, table)
        except pl.PlanlensError as error:
            failed[name] = str(error)
            table.leave_out_rest(name, "this part stopped. See the note at the top")
            study.note(f"the part {name} stopped: {error}. The same command tries it again.")

    domains = [domain.name for domain in study.domains]
    report = pl.Report("Plans Don't Persist, beside your results")
    report.text(
        f"{study.model.name} played {' and '.join(domains)}, and replayed its own episodes. "
        "The paper's figures (arXiv 2606.22953) are for Llama-3.1-70B on ALFWorld and HotpotQA, unless another model "
        "is named. Lines that start with Control are tests that the paper did not run. Each part has a fuller "
        "report.html in its own subfolder."
    )
    common.describe(report, run, "The first domain")
    report.note(*study.notes)
    for name, title in plans_figures.TITLES.items():
        report.heading(title)
        table.add_to(report, name)
        if plot := plots.get(name):
            report.figure(name, *plot)
    summary = {"model": study.model.name, "domains": domains, "sizes": vars(study.sizes)}
    summary |= {"figures": table.table, **table.details, "failed_parts": failed, "notes": study.notes}
    report.save(args.out, summary, overwrite=args.overwrite)
    print(table)


def dry_run(study: Study) -> None:
    args, sizes, agent = study.args, study.sizes, study.agent(study.first)
    stages, options = {}, {"conditions": CONDITIONS, "layers": args.layers}
    for domain in study.domains:
        tasks = study.recorded_tasks(domain)
        stages[f"play {domain.name}"] = costs.of_playing(study.agent(domain), tasks, args.batch_size)
        stages[f"replay {domain.name}"], few = costs.of_replaying(study.agent(domain), tasks, **options)
    one_replay = stages[f"replay {study.first.name}"]
    if "other" in args.only and args.other_model:
        stages["replay on the other model"] = costs.times(one_replay, 2 / (len(CONDITIONS) + 1))
    if "heads" in args.only:
        stages["heads"] = costs.times(one_replay, 2 / (len(CONDITIONS) + 1))

    one_arm = costs.times(costs.of_playing(agent, study.test_tasks, args.batch_size), sizes.runs)
    if "steering" in args.only:
        # No steering, and each strength with its random direction. Then three more arms for the top heads.
        stages["steering"] = costs.times(one_arm, 1 + 2 * len(sizes.strengths) + 3)
    arms = len(args.policies) * len(args.budgets.split(","))
    if {"stress", "offline"} & {*args.only}:
        stages["stress"] = costs.times(one_arm, arms + sizes.pilot / sizes.test)
    if "offline" in args.only:
        stages["offline"] = costs.times(one_arm, arms / sizes.runs) | {"new_tokens": 0}
    if study.switches:
        stages["play with thinking"] = costs.of_playing(study.thinker, study.thinking_tasks, args.batch_size)
    print(f"{few.model}: {few.weight_bytes / 1e9:.1f} GB of weights in {few.precision}\n")
    print(costs.describe(stages, args.remote))


if __name__ == "__main__":
    parser = common.parser(__doc__, reads_logs=False)
    parser.set_defaults(layers="paper")
    common.add_game_options(parser, ["alfworld", "textcraft", "errand"])
    parser.add_argument("--dry-run", action="store_true", help="print the rough cost; load and queue nothing")
    parser.add_argument("--games", help="ALFWorld's folder of games; by default where alfworld-download puts them")
    parser.add_argument("--example", action="store_true", help="in ALFWorld: a worked example, and the action alone")
    parser.add_argument("--questions", help="a HotpotQA file, such as hotpot_dev_distractor_v1.json")
    parser.add_argument("--other-model", help="a second model, to which the probe is carried")
    parser.add_argument(
        "--only", type=common.names_among(PARTS), default=list(PARTS), help=f"some of the parts: {','.join(PARTS)}"
    )
    parser.add_argument("--test", type=int, help="tasks for steering and the stress test (default 30)")
    parser.add_argument("--runs", type=int, help="episodes of each of those tasks (default 5)")
    parser.add_argument("--pilot", type=int, help="tasks that set the gate's threshold (default 10)")
    parser.add_argument("--policies", type=common.names_among(POLICIES), default=POLICIES, help="of the stress test")
    parser.add_argument("--budgets", default="4", help="of the stress test, such as 4,8. The first is the paper's")
    parser.add_argument("--readers", nargs="+", default=[], metavar="MODEL", help="small models, for offline and proxy")
    parser.add_argument("--explained", type=int, help="steps at which proxy compares the readers (default 40)")
    parser.add_argument("--thinkers", type=int, help="under --no-thinking, further tasks to play with it (default 40)")
    parser.add_argument("--thinking-steps", type=int, help="their step limit (default 20)")
    parser.add_argument("--thinking-tokens", type=int, help="the longest thought (default 1024)")
    parser.add_argument("--guard-after", type=int, default=2, help="steps of a game before the plan (default 2)")
    parser.add_argument("--steps", help="the steps to replay, such as near-plan:3; by default all")
    parser.add_argument("--play-dtype", help="such as bfloat16: a faster precision for all but the distances")
    parser.add_argument("--temperature", type=float, default=0.7, help="of the agent (default 0.7)")
    parser.add_argument("--mode", choices=["free", "choice"], help="in ALFWorld: write freely, or choose a command")
    parser.add_argument("--show-choices", action="store_true", help="list the admissible commands at each step")
    parser.add_argument("--questions-guard-after", type=int, default=4, help="HotpotQA steps before the plan")
    common.run(main, parser)

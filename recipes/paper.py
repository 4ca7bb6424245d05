"""All of "Plans Don't Persist" with planlens's controls, on one page with the paper's figures beside yours.

python recipes/paper.py --out out/try --quick
python recipes/paper.py --model meta-llama/Llama-3.1-70B-Instruct --remote \\
    --questions hotpot_dev_distractor_v1.json --out out/70b

The model plays ALFWorld and HotpotQA, writes its own plan when asked, and then replays its own episodes.
Add --dry-run to see the cost first. If a run stops, give the same command again and it resumes.
Where ALFWorld or HotpotQA is missing, generated tasks stand in for it, and the page says so.
"""

import argparse

import common
from papers import costs, plans_figures
from papers.plans_parts import PARTS, POLICIES
from papers.plans_study import CONDITIONS, Study
from papers.side_by_side import SideBySide

import planlens as pl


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

    report = pl.Report("Plans Don't Persist, beside your results")
    report.text(
        f"{study.model.name} played {study.first.name} and {study.second.name}, and replayed its own episodes. "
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
    summary = {"model": study.model.name, "domains": [study.first.name, study.second.name], "sizes": vars(study.sizes)}
    summary |= {"figures": table.table, "failed_parts": failed, "notes": study.notes}
    report.save(args.out, summary, overwrite=args.overwrite)
    print(table)


def dry_run(study: Study) -> None:
    args, sizes, agent = study.args, study.sizes, study.agent(study.first)
    stages, options = {}, {"conditions": CONDITIONS, "layers": args.layers}
    for domain in [study.first, study.second] if "transfer" in args.only else [study.first]:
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
    if "stress" in args.only:
        stages["stress"] = costs.times(one_arm, len(POLICIES) + sizes.pilot / sizes.test)
    print(f"{few.model}: {few.weight_bytes / 1e9:.1f} GB of weights in {few.precision}\n")
    print(costs.describe(stages, args.remote))


def parts(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if unknown := [name for name in names if name not in PARTS]:
        raise argparse.ArgumentTypeError(f"there is no part {unknown[0]!r}: choose among {', '.join(PARTS)}")
    return names


if __name__ == "__main__":
    parser = common.parser(__doc__, reads_logs=False)
    parser.set_defaults(layers="paper")
    parser.add_argument("--dry-run", action="store_true", help="print the rough cost; load and queue nothing")
    parser.add_argument("--games", help="ALFWorld's folder of games; by default where alfworld-download puts them")
    parser.add_argument("--questions", help="a HotpotQA file, such as hotpot_dev_distractor_v1.json")
    parser.add_argument("--other-model", help="a second model, to which the probe is carried")
    parser.add_argument("--only", type=parts, default=list(PARTS), help=f"some of the parts: {','.join(PARTS)}")
    parser.add_argument("--test", type=int, help="tasks for steering and the stress test (default 30)")
    parser.add_argument("--runs", type=int, help="episodes of each of those tasks (default 5)")
    parser.add_argument("--max-steps", type=int, help="the step limit (default 20)")
    parser.add_argument("--max-new-tokens", type=int, help="the longest reply (default 96); raise it for reasoning")
    parser.add_argument("--plan-tokens", type=int, help="the longest plan (default 192); raise it for reasoning")
    parser.add_argument("--temperature", type=float, default=0.7, help="of the agent (default 0.7)")
    parser.add_argument("--mode", choices=["free", "choice"], help="in ALFWorld: write freely, or choose a command")
    parser.add_argument("--show-choices", action="store_true", help="list the admissible commands at each step")
    parser.add_argument("--questions-guard-after", type=int, default=4, help="HotpotQA steps before the plan")
    parser.add_argument("--batch-size", type=int, default=16, help="episodes under way at once; less saves memory")
    common.run(main, parser)

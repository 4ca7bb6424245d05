"""A head sweep on GPT-2's indirect-object task, beside the heads that Wang et al. (arXiv 2211.00593) name.

The corrupt prompts have three other names, so that they give neither answer. Heads are patched at the last token.
"""

from itertools import permutations

import common

import planlens as pl

NAMES = ["Mary", "John", "Tom", "James", "Dan", "Sid", "Martin", "Amy"]
TEXTS = [
    "When {first} and {second} went to the store, {subject} gave a drink to",
    "After {second} and {first} went to the park, {subject} gave the ball to",
]
PUBLISHED = {"name mover": [(9, 9), (9, 6), (10, 0)], "negative name mover": [(10, 7), (11, 10)]}


def main() -> None:
    cases = [(text, first, second) for text in TEXTS for first, second in permutations(NAMES, 2)]
    clean = [text.format(first=first, second=second, subject=second) for text, first, second in cases]
    corrupt = [text.format(first="Paul", second="Anna", subject="Mark") for text, _, _ in cases]
    metrics = [pl.LogitDiff(f" {first}", f" {second}") for _, first, second in cases]
    sweep = pl.patch_sweep("openai-community/gpt2", clean, corrupt, metrics, at="last", direction="denoise")
    cells = sweep.cells.set_index(["layer", "head"])[["effect", "low", "high"]]
    cells["rank"] = cells["effect"].rank(ascending=False)
    print(f"The logit difference is {sweep.clean:.2f} when clean and {sweep.corrupt:.2f} when corrupt.")
    common.show(
        [{"head": head, "role": role, **cells.loc[head]} for role, heads in PUBLISHED.items() for head in heads]
    )


if __name__ == "__main__":
    main()

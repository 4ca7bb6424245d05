"""A layer × head sweep at the last token of a real 20-step episode, beside a plain TransformerLens loop.

The loop makes one pass for each cell. It is timed on a few cells and scaled, and their values are checked against ours.
"""

import common
import numpy as np
import torch
from transformer_lens.model_bridge import TransformerBridge

import planlens as pl

SAMPLED_CELLS = 5


@torch.no_grad()
def main() -> None:
    model = pl.load_model(common.MODEL, device="cpu")
    prompts = pl.step_prompts(model, common.twenty_step_episodes(), conditions=["filler"], limit=1)
    clean, corrupt = prompts.select(step=19)
    right, wrong = (int(token) for token in clean.reply_ids[:2])
    options = {"metric": pl.LogitDiff(right, wrong), "at": "last", "direction": "denoise", "progress": False}
    exact_seconds, sweep = common.timed(lambda: pl.patch_sweep(model, clean, corrupt, **options))
    estimate_seconds, estimated = common.timed(
        lambda: pl.patch_sweep(model, clean, corrupt, method="attribution", **options)
    )

    bridge = TransformerBridge.boot_transformers(common.MODEL, device="cpu")
    source, target = (torch.tensor(prompt.ids).long()[None] for prompt in (clean, corrupt))
    cache_seconds, (_, cache) = common.timed(
        lambda: bridge.run_with_cache(source, names_filter=lambda name: name.endswith("hook_z"), logits_to_keep=1)
    )

    def cell(layer: int, head: int) -> float:
        def patch(z: torch.Tensor, hook: object) -> torch.Tensor:
            z[:, -1, head] = cache[f"blocks.{layer}.attn.hook_z"][:, -1, head]
            return z

        logits = bridge.run_with_hooks(target, fwd_hooks=[(f"blocks.{layer}.attn.hook_z", patch)], logits_to_keep=1)
        return (logits[0, -1, right] - logits[0, -1, wrong]).item()

    sample = sweep.top(SAMPLED_CELLS)
    cell_seconds, values = common.timed(lambda: [cell(*place) for place in sample[["layer", "head"]].to_numpy()])
    np.testing.assert_allclose(sample["value"], values, atol=1e-3)
    loop_seconds = cache_seconds + cell_seconds * (len(sweep.cells) + 1) / SAMPLED_CELLS

    times = {"TransformerLens loop": loop_seconds, "planlens": exact_seconds, "planlens, attribution": estimate_seconds}
    common.show([{"": name, "seconds": s, "times as fast as the loop": loop_seconds / s} for name, s in times.items()])
    correlation = np.corrcoef(estimated.cells["estimate"], sweep.cells["effect"])[0, 1]
    print(
        f"{len(sweep.cells)} cells, {len(clean.ids)} tokens. The estimate correlates {correlation:.3f} with the effect."
    )


if __name__ == "__main__":
    main()

"""The figures of "Plans Don't Persist" (arXiv 2606.22953). They are for Llama-3.1-70B unless another is named."""

from papers.side_by_side import NOT_RUN, Figure

SIGNAL = {1: 0.453, 2: 0.110, 3: 0.060, 5: 0.027}  # by steps after the plan
PEAK_DEPTH, PEAK_SIGNAL = 0.4, 0.686
SUCCESS = {"none": 56.7, "naive": 22.0, "plan_protected": 20.7, "probe_gated": 24.7}  # in percent
STEERING = {0.5: 1.3, 1.0: -3.3, 2.0: -3.3}  # the change in success, in points, by strength

TITLES = {
    "decay": "Decay of the plan's signal",
    "probe": "The probe",
    "transfer": "A second domain",
    "reasoning": "Reasoning models",
    "other": "A second model",
    "heads": "Attention heads",
    "steering": "Steering",
    "stress": "The compression stress test",
    "offline": "Does the offline test predict the live one?",
    "proxy": "Is a small reader a fair proxy?",
}

_BY_PART = {
    "decay": [
        ("won", "Recorded episodes that the agent won, %", "56.7, in its stress test"),
        ("signal_1", "Distance when the plan is stripped, 1 step after the plan", "0.453 (8B: 0.382)"),
        *((f"signal_{step}", f"The same, {step} steps after", f"{SIGNAL[step]:.3f}") for step in (2, 3, 5)),
        ("decay_factor", "Decay factor: the distance at step +1 over that at +2", "4.1 (8B: 10.9)"),
        ("peak_depth", "Depth of the layer with the largest distance, from 0 to 1", "0.4 (8B: 0.375)"),
        ("peak_signal", "Distance in that layer", "0.686"),
        ("noise_floor", "Distance that rounding alone gives", "under 0.001, before the plan"),
        ("filler_vs_strip", "Control: neutral text for the plan, against no exchange, at +1", NOT_RUN),
        ("filler", "Control: neutral text for the plan, at +1", NOT_RUN),
        ("shuffle", "Control: the plan's tokens shuffled, at +1", NOT_RUN),
        ("random", "Control: random tokens for the plan, at +1", NOT_RUN),
        ("swap", "Control: another task's plan, at +1", NOT_RUN),
        ("swap_over_strip", "Control: that distance over the stripped plan's", NOT_RUN),
        ("swap_decay_factor", "Control: decay factor with another task's plan", NOT_RUN),
    ],
    "probe": [
        ("r2", "R², under the paper's protocol", "0.875"),
        ("auroc", "AUROC, under the paper's protocol", "0.999"),
        ("precision", "Precision, under the paper's protocol", "0.985"),
        ("recall", "Recall, under the paper's protocol", "0.825"),
        ("r2_of_step", "R² with which the state gives the step number", "0.978"),
        ("auroc_by_task", "Control: AUROC, with each task kept in one fold", NOT_RUN),
        ("auroc_step_only", "Control: AUROC of the step number alone", NOT_RUN),
        ("r2_within_step", "Control: R² with the step held fixed", NOT_RUN),
        ("r2_within_step_tuned", "Control: the same, with the penalty chosen inside the folds", NOT_RUN),
    ],
    "transfer": [
        ("second_won", "Episodes of the second domain that the agent won, %", "not given"),
        ("second_decay_factor", "Decay factor in the second domain", "12.4"),
        ("second_swap", "Control: another task's plan there, at +1", NOT_RUN),
        ("transfer_auroc", "AUROC of the first domain's probe there", "1.000"),
        ("transfer_f1", "F1 before recalibration", "0.678"),
        ("transfer_f1_recalibrated", "F1 after recalibration", "0.920"),
        ("transfer_step_only", "Control: AUROC of the step number alone there", NOT_RUN),
        ("transfer_within_step", "Control: correlation with the step held fixed", NOT_RUN),
    ],
    "reasoning": [
        ("thinking_won", "Episodes with thinking that the agent won, %", "not given"),
        ("thoughts_cut", "Thoughts that were cut at their budget, %", "not given"),
        ("thoughts_empty", "Steps with no thought, %", "not given"),
        ("thinking_signal", "Distance at +1 when the plan is stripped", "R1-Distill-70B: 0.022"),
        ("late_signal", "The same at the last step that half the episodes reach", "Qwen3-32B: 0.13 at +19, from 0.03"),
        ("strict_signal", "Distance at +1 when earlier reasoning is stripped too", "R1-Distill-70B: 0.058"),
        ("strict_gain", "Gain over plain stripping, %", "R1-Distill-70B: 163 (Llama: 4.8)"),
        ("strict_control", "Control: the gain with the reasoning gone from both runs, %", NOT_RUN),
        ("strict_gain_2", "The gain at +2, after a thought that has seen the plan, %", "not given"),
        ("strict_control_2", "Control: the same with the reasoning gone from both runs, %", NOT_RUN),
        ("thinking_auroc", "AUROC, with thinking on, of the probe from thinking off", "Llama to R1-Distill: 0.748"),
        ("thinking_own_auroc", "AUROC of a probe that was fitted with thinking on", "1.000"),
        ("thinking_step_only", "Control: AUROC of the step number alone", NOT_RUN),
        ("thinking_angle", "Angle between the two probes, degrees", "89.3"),
        ("thinking_within_step", "Control: correlation with the step held fixed", NOT_RUN),
        ("restated", "Word triples of the thought at +1 that are in the plan and not in the task, %", NOT_RUN),
        ("restated_control", "Control: the same for another task's plan, %", NOT_RUN),
        ("lost_plan_alone", "Nats that the action at +1 loses with another task's plan, and no thought", NOT_RUN),
        ("lost_plan", "The same after its own thought", NOT_RUN),
        ("lost_thought", "Nats that it loses with its own plan, and another task's thought", NOT_RUN),
    ],
    "other": [
        ("other_auroc", "AUROC of the probe on the second model", "R1-Distill-70B: 0.748"),
        ("other_own_auroc", "AUROC of the second model's own probe", "1.000"),
        ("other_step_only", "Control: AUROC of the step number alone", NOT_RUN),
        ("other_angle", "Angle between the two probes, degrees", "89.3"),
        ("other_within_step", "Control: correlation with the step held fixed", NOT_RUN),
    ],
    "heads": [
        ("top_heads", "Share of the top 3 heads of the peak layer, along the probe, %", "23, of 64 heads"),
        ("patched", "Control: difference recovered by patching the top 3 of all layers, %", NOT_RUN),
        ("patched_random", "Control: the same for random heads, %", NOT_RUN),
    ],
    "steering": [
        *((f"steer_{x:g}", f"Change in success at strength {x:g}, points", f"{y:+}") for x, y in STEERING.items()),
        ("steer_heads", "Through the top heads alone, at strength 0.5, points", "+3.3 and -4.4, in two settings"),
        ("steer_random", "Control: a random direction at strength 0.5, points", NOT_RUN),
    ],
    "stress": [
        ("none", "Success with the whole context (none), %", "56.7"),
        ("naive", "Success with the last 4 messages (naive), %", "22.0"),
        ("plan_protected", "Success with those and the plan (plan_protected), %", "20.7"),
        ("probe_gated", "Success when the probe brings the plan back (probe_gated), %", "24.7"),
        ("reinjections", "Times that the probe brought the plan back, in an episode", "6.1"),
        ("timer", "Control: success when a timer brings the plan back as often (timer), %", NOT_RUN),
        ("plan_evicted", "Control: success with everything but the plan (plan_evicted), %", NOT_RUN),
        ("masking", "Control: success with old results hidden (masking), %", NOT_RUN),
        ("payback", "Control: success with those hidden only when it pays (payback), %", NOT_RUN),
    ],
    "offline": [("predicts", "Rank correlation of the offline loss with live success, over the arms", NOT_RUN)],
    "proxy": [("same_top", "Steps at which the first small reader's top piece is the agent's own, %", NOT_RUN)],
}
FIGURES = [
    Figure(key, part, description, paper) for part, lines in _BY_PART.items() for key, description, paper in lines
]

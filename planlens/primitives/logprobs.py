"""`logprobs`: how likely a reply is."""

import pandas as pd

from planlens.edits.kinds import Edits
from planlens.errors import PlanlensError, warn
from planlens.models.load import ModelLike, load_model
from planlens.primitives.inputs import Continuations, Prompts, prompts_of
from planlens.primitives.measurement import Measurement
from planlens.prompts.where import Place


def logprobs(
    model: ModelLike,
    prompts: Prompts,
    continuations: Continuations = None,
    *,
    score: Place = "reply",
    edits: Edits = None,
    keep_reasoning: bool = False,
    progress: bool = True,
) -> pd.DataFrame:
    """The log-probability of each prompt's recorded reply, or of the continuations given, in nats.

    The prompts are what `step_prompts` gives, or strings, token ids or lists of chat messages. A continuation is a
    string or token ids. `score="action"` counts only the reply's action. The columns are `row`, the step's labels,
    `tokens`, `logprob` (their sum) and `token_logprobs`. `edits` and `keep_reasoning` are as in `capture`.
    """
    model = load_model(model, lazy=True)
    listed = prompts_of(model, prompts, continuations, keep_reasoning)
    scores = Measurement(model, listed, read=None, score=score, edits=edits).run(progress).scores
    empty = int((scores["tokens"] == 0).sum())
    if empty == len(scores):
        raise PlanlensError("no prompt has a recorded reply to score: give continuations")
    if empty:
        warn(f"{empty} of {len(scores)} rows have no reply to score, and their log-probability is NaN")
    return scores.drop(columns=["kl", "edited"])

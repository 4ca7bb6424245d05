"""What a chat template keeps from the model. Qwen3's and R1-Distill's drop the reasoning of earlier turns."""

from collections.abc import Sequence

from planlens.episodes.calls import prose_of
from planlens.episodes.episode import PLAN, Episode
from planlens.episodes.grammar import answer_of, think_blocks
from planlens.prompts.step import StepPrompt
from planlens.prompts.template import shows


def dropped_notes(prompt: StepPrompt) -> list[str]:
    """A note for each kind of text that the messages hold and the prompt does not."""
    text = prompt.text
    kinds = {f"{message.role} text" for message in prompt.messages if not shows(text, answer_of(message.content))}
    cures = dict.fromkeys(sorted(kinds), "try another template")
    if _dropped_reasoning(prompt):
        cures["reasoning"] = "keep it with keep_reasoning=True or --keep-reasoning"
    return [
        f"the chat template drops earlier {kind} from the prompts, so the model never sees it: {cure}"
        for kind, cure in cures.items()
    ]


def drops_unevenly(a: StepPrompt, b: StepPrompt) -> bool:
    """Whether the template drops reasoning from one of two prompts that it shows in the other.

    Qwen3's keeps reasoning only after the last user turn, so a guard exchange decides what it drops.
    """
    return any(shows(other.text, thought) for one, other in [(a, b), (b, a)] for thought in _dropped_reasoning(one))


def shows_plan(episode: Episode, prompts: Sequence[StepPrompt]) -> bool:
    """Whether any of the plan reaches any of the prompts."""
    pieces = [answer_of(piece).strip() or piece for piece in episode.texts(PLAN)]
    pieces += [prose for m in episode.messages for i in m.calls(PLAN) for prose in prose_of(m.tool_calls[i]) if prose]
    return any(shows(prompt.text, piece) for prompt in prompts for piece in pieces)


def _dropped_reasoning(prompt: StepPrompt) -> list[str]:
    thoughts = [
        m.content[block.inner_start : block.inner_end] for m in prompt.messages for block in think_blocks(m.content)
    ]
    thoughts += [message.reasoning for message in prompt.messages if message.reasoning]
    return [thought for thought in thoughts if not shows(prompt.text, thought)]

"""What a small model has to be told beyond a game's own instructions."""

import copy

import planlens as pl

ACTION_ONLY = 'Unless you are asked for your plan, reply with one line: "Action:" and one command.'
# SmolLM3's template asks for a thought only where there is no system prompt. Without this, most thoughts are empty.
THINK_FIRST = (
    "Structure every response in two sections, in this format: <think> your reasoning, step by step </think> your "
    "answer. The reasoning is never empty, but keep it to a few short sentences. Unless you are asked for your plan, "
    'the answer is only one line: "Action:" and one command.'
)
# The room is invented, so that it solves no game.
_HOUSE_EXAMPLE = """ You can take only what you see where you are. Clean with a sinkbasin, heat with a microwave and \
cool with a fridge, while you hold the object. To look at an object in a lamp's light, hold it and use the lamp.

An example:
User: You see a cabinet 1, a countertop 1, a shelf 1, and a sinkbasin 1.
Your task is to: put a clean ladle in shelf.
You: Action: go to cabinet 1
User: The cabinet 1 is closed.
You: Action: open cabinet 1
User: The cabinet 1 is open. In it, you see a cup 1.
User: Write out your plan.
You: I will search until I see a ladle, take it, clean it at sinkbasin 1, and bring it to shelf 1.
User: Continue.
You: Action: go to countertop 1
User: On the countertop 1, you see a bread 1, and a ladle 2.
You: Action: take ladle 2 from countertop 1
User: You pick up the ladle 2 from the countertop 1.
You: Action: go to sinkbasin 1
User: On the sinkbasin 1, you see nothing.
You: Action: clean ladle 2 with sinkbasin 1
User: You clean the ladle 2 using the sinkbasin 1.
You: Action: go to shelf 1
User: On the shelf 1, you see a vase 1.
You: Action: {put}"""


def with_example(game: pl.Environment) -> pl.Environment:
    """An ALFWorld game with a worked example. Releases of the games differ in the command that puts a thing down."""
    put = "move ladle 2 to shelf 1" if "move OBJECT" in game.instructions else "put ladle 2 in/on shelf 1"
    game = copy.copy(game)
    game.instructions += _HOUSE_EXAMPLE.format(put=put)
    game.reply_format = ACTION_ONLY
    return game


def thinking_first(task: pl.Environment) -> pl.Environment:
    task = copy.copy(task)
    task.reply_format = THINK_FIRST
    return task

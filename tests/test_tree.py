import numpy as np
import pytest
from helpers import plain_states
from hypothesis import given, settings, strategies as st

import planlens as pl
from planlens.models.engine.jobs import schedule
from planlens.prompts.tree import Prompt, Tree

sequences = st.lists(st.lists(st.sampled_from([3, 4, 300]), min_size=1, max_size=9), min_size=1, max_size=9)


@given(sequences, st.sampled_from(["tree", "paths", "none"]))
def test_a_tree_gives_its_prompts_back(lists, sharing):
    tree = Tree([Prompt.last_token(ids) for ids in lists], sharing=sharing)
    assert [prompt.ids.tolist() for prompt in tree.prompts()] == lists


@given(sequences)
def test_each_distinct_prefix_is_one_node(lists):
    prefixes = {tuple(ids[: n + 1]) for ids in lists for n in range(len(ids))}
    assert len(Tree([Prompt.last_token(ids) for ids in lists])) == len(prefixes)


@given(sequences, st.integers(4, 9), st.integers(0, 1))
def test_passes_cover_each_node_once_within_the_chunk(lists, chunk, recompute):
    tree = Tree([Prompt.last_token(ids) for ids in lists])
    passes = schedule(tree, chunk, recompute=recompute)
    assert [node for start, stop, *_ in passes for node in range(start, stop)] == list(range(len(tree)))
    assert all(stop - start + (0 if cached else tree.positions[start]) <= chunk for start, stop, cached, _ in passes)


@pytest.fixture(scope="module")
def two_at_a_time(hf, tokenizer):
    return pl.load_model(hf, tokenizer=tokenizer, chunk=2)


@settings(max_examples=20)
@given(st.lists(sequences, min_size=1, max_size=3))
def test_any_trees_give_the_states_of_plain_passes(two_at_a_time, hf, groups):
    trees = [Tree([Prompt.last_token(ids) for ids in lists]) for lists in groups]
    for lists, readout in zip(groups, two_at_a_time.run(trees, "resid", [0, 1]), strict=True):
        np.testing.assert_allclose(readout.states, [plain_states(hf, ids)[-1, :2] for ids in lists], atol=1e-4)

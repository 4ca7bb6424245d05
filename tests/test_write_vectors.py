"""What each part of a model writes, as whole vectors."""

import numpy as np
from helpers import plain_writes

from planlens.hashing import digest
from planlens.models.engine.jobs import Reading
from planlens.prompts.tree import Prompt, Tree


def test_whole_writes_equal_those_from_the_weights(subject):
    model, hf, _ = subject
    sequences = [[5, 9, 14, 20], [5, 9, 30]]
    tree = Tree([Prompt.last_token(ids) for ids in sequences])
    extras = next(model.read([tree], Reading(model.write_taps(1), writes=True, vectors=True))).extras
    assert extras["writes"].shape == (2, 2, model.n_heads + 2, model.d_model)
    for row, ids in enumerate(sequences):
        parts, total, _ = plain_writes(hf, ids, 1)
        np.testing.assert_allclose(extras["embed"][row], parts[0], atol=1e-3)
        np.testing.assert_allclose(extras["writes"][row].reshape(-1, model.d_model), parts[1:], atol=1e-3)
        np.testing.assert_allclose(extras["total"][row], total, atol=1e-3)


def test_vectors_count_in_the_digest_only_when_asked_for():
    projected = Reading([("resid", 1)], writes=True)
    assert projected.digest() == digest(projected.taps, 0, True, None)
    assert Reading(projected.taps, writes=True, vectors=True).digest() != projected.digest()

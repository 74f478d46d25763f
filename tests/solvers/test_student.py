import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from embscale.ranking.metrics import compute_ndcg
from embscale.ranking.top_k import ItemScores
from embscale.runtime.csr import Pairs
from embscale.runtime.threads import open_thread_pool
from embscale.solvers.base import Problem
from embscale.solvers.distilled import Distilled
from embscale.solvers.histories import Histories
from embscale.solvers.student import (
    RMSPROP_DECAY,
    DistillationLoss,
    NegativeSampler,
    RMSprop,
    StudentSettings,
    apply_step,
    compute_inclusion_probabilities,
)
from tests.solvers import plain


def compute_reference_loss(users, items, lists, targets, seen, corrections):
    """`corrections` (users x items) is subtracted from an unlisted item's score, and is inf unless it was sampled."""
    target_weights = np.zeros((len(lists), len(items) + 1))
    np.put_along_axis(target_weights, lists, targets[None], 1)
    target_weights = torch.from_numpy(target_weights[:, :-1] / target_weights[:, :-1].sum(1, keepdims=True))
    logits = users @ items.T - torch.from_numpy(
        np.where(target_weights > 0, 0, np.where(seen > 0, np.inf, corrections))
    )
    return -(target_weights * logits.log_softmax(1).clamp(min=-1e9)).sum()


@given(st.integers(1, 8), st.sampled_from([1, 5, 100]), st.integers(0, 99))
def test_steps_follow_autograd_on_the_dense_loss(length, count, seed):
    """With 100 negatives of 9 items it is the full softmax."""
    random, seen = np.random.default_rng(seed), plain.make_random_matrix(12, 9, 0.3, seed)
    lists = plain.rank_by_sorting(random.random((12, 9)), seen, length).astype(np.int32)
    targets, tables = StudentSettings(length=length).targets, [random.normal(size=(rows, 3)) for rows in (12, 9)]
    negatives = NegativeSampler(lists, targets, np.ones(9, bool), count)
    loss, optimizers = (
        DistillationLoss(lists, targets, Pairs.from_matrix(seen), negatives),
        [RMSprop(table.astype(np.float32)) for table in tables],
    )
    squares, totals = [np.zeros(12), np.zeros(9)], [np.zeros(12), np.zeros(9)]
    for optimizer, square, total in zip(optimizers, squares, totals, strict=True):
        optimizer.squares[:] = optimizer.totals[:] = square[:] = total[:] = 1  # so that rounding is not magnified
    for _ in range(3):
        groups, draws = np.split(random.permutation(12)[:8], 2), negatives.sample_items(2, random)
        batch, corrections = np.concatenate(groups), np.full((12, 9), np.inf)
        for group, draw in zip(groups, draws, strict=True):
            corrections[np.ix_(group, draw)] = np.log(negatives.probabilities[draw])
        users, items = leaves = [torch.tensor(table, requires_grad=True) for table in tables]
        compute_reference_loss(
            users[batch], items, lists[batch], targets, seen[batch].toarray(), corrections[batch]
        ).backward()
        touched = batch, np.setdiff1d(np.append(lists[batch], draws), -1)
        for table, leaf, rows, square, total in zip(tables, leaves, touched, squares, totals, strict=True):
            gradients = leaf.grad.numpy()[rows]
            square[rows], total[rows] = (
                RMSPROP_DECAY * square[rows] + (gradients**2).mean(1),
                RMSPROP_DECAY * total[rows] + 1,
            )
            table[rows] -= 0.3 * gradients / np.sqrt(square[rows] / total[rows])[:, None]
        with open_thread_pool(2) as parallel_map:
            apply_step(loss, *optimizers, groups, draws, 0.3, parallel_map)
    for optimizer, table in zip(optimizers, tables, strict=True):
        np.testing.assert_allclose(optimizer.table, table, atol=1e-4)


def test_negatives_are_distinct_and_sampled_with_their_inclusion_probabilities():
    np.testing.assert_allclose(
        compute_inclusion_probabilities(np.array([100.0, 0, 2, 1, 1]), 2), [1, 0, 0.5, 0.25, 0.25]
    )
    random = np.random.default_rng(0)
    lists, known = random.geometric(0.3, (200, 3)).clip(max=28).astype(np.int32), np.arange(30) > 0
    negatives = NegativeSampler(lists, StudentSettings(length=3).targets, known, 8)
    draws = negatives.sample_items(20_000, random)
    assert draws.shape == (20_000, 8)
    assert (np.diff(np.sort(draws)) > 0).all()
    assert ((negatives.probabilities > 0) == known).all()
    np.testing.assert_allclose(np.bincount(draws.ravel(), minlength=30) / 20_000, negatives.probabilities, atol=0.015)


def test_a_student_reproduces_its_teachers_lists():
    train, valid, _ = plain.make_planted_split()
    problem, targets = Problem(train), Pairs.from_matrix(valid)
    for student in Distilled(64, knee=4, epochs=90), Distilled(64, teacher="ease", ease_l2=100, epochs=90):
        expected = plain.rank_all_users(student.teacher_model.fit(problem).bind_histories(Histories(train)), train)
        actual = plain.rank_all_users(ItemScores.from_vectors(*student.fit(problem)), train)
        assert (actual[:, :, None] == expected[:, None]).any(2).mean() > 0.95
        assert compute_ndcg(actual, targets).mean() > 0.98 * compute_ndcg(expected, targets).mean()

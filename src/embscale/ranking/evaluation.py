"""Validation and test metrics of a torch `Scorer`."""

from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchmetrics import Metric

from embscale.config.schema import MAIN_K
from embscale.data.dataset import Dataset
from embscale.ops import tiling
from embscale.ops.group import ProcessGroup
from embscale.ranking.metrics import build_hits, compute_user_metrics, list_metric_keys, sum_user_metrics
from embscale.ranking.ranker import Ranker
from embscale.ranking.scorer import Scorer

Part = Literal["valid", "test"]


class RankingMetrics(Metric):
    """Every metric at each cut-off in `top_k`, averaged over the users of all processes."""

    full_state_update = False
    higher_is_better = True
    totals: Tensor
    user_count: Tensor

    def __init__(self, top_k: Sequence[int]) -> None:
        super().__init__(compute_with_cache=False)
        self.top_k, self.keys = tuple(top_k), list_metric_keys(top_k)
        self.add_state("totals", torch.zeros(len(self.keys), dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("user_count", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, hits: np.ndarray, target_counts: np.ndarray) -> None:
        self.totals += torch.from_numpy(sum_user_metrics(hits, target_counts, self.top_k)).to(self.totals.device)
        self.user_count += len(hits)

    def compute(self) -> dict[str, Tensor]:
        return dict(zip(self.keys, (self.totals / self.user_count).cpu(), strict=True))


class Evaluation:
    """Accumulates metrics on `data`. `replicas` split the users without padding, so that no user counts twice."""

    user_ndcg: NDArray[np.float32]
    """Each user's NDCG@20 in the last test pass, in the order that the users were added."""
    target_ranks: NDArray[np.int32]
    """The 1-based rank of each entry of `data.test` in the last test pass, or 0 if it is beyond `max(top_k)`."""

    def __init__(self, data: Dataset, top_k: Sequence[int], replicas: ProcessGroup, device: torch.device) -> None:
        self.data, self.replicas, self.device = data, replicas, device
        self.ranker = Ranker(data.popularity)
        self.metrics = RankingMetrics(top_k).to(device)
        self._test_chunks: list[NDArray[np.int64]] = []
        self._local_ranks = np.zeros(len(data.test), np.int32)

    def add_users(self, scorer: Scorer, part: Part, users: NDArray[np.int64]) -> None:
        """Rank `users`, who each have a target in `part`, by `scorer`. Their lists omit `data.get_masks(part)`."""
        data, k = self.data, max(self.metrics.top_k)
        excluded, pairs = data.get_masks(part), data.valid if part == "valid" else data.test
        local_users = users[self.replicas.get_shard_slice(len(users))]
        targets = pairs.select_rows(local_users)
        ranks = self.ranker.rank_targets(scorer, local_users, excluded, targets, k)
        self.metrics.update(build_hits(targets.users, ranks, len(local_users), k), targets.counts)
        if part == "test":
            self._test_chunks.append(users)
            self._local_ranks[pairs.locate_rows(local_users)[1]] = ranks

    def compute_metrics(self, part: Part) -> dict[str, float]:
        """Return the mean metrics of the users added since the last call, with keys prefixed by `part`."""
        results = {f"{part}_{key}": float(value) for key, value in self.metrics.compute().items()}
        self.metrics.reset()
        if part == "test":
            self.target_ranks = self.replicas.sum_(torch.from_numpy(self._local_ranks).to(self.device)).cpu().numpy()
            self.user_ndcg = np.concatenate([self._compute_user_ndcg(users) for users in self._test_chunks])
            self._test_chunks, self._local_ranks = [], np.zeros_like(self._local_ranks)
        return results

    def evaluate_scorer(self, scorer: Scorer, part: Part, chunks: Iterable[NDArray[np.int64]]) -> dict[str, float]:
        """Return the mean metrics of `scorer` on `part`, over all the users in `chunks`."""
        for users in chunks:
            self.add_users(scorer, part, users)
        return self.compute_metrics(part)

    def build_popularity_scorer(self) -> Scorer:
        """Return the baseline that scores each item by its number of training pairs."""
        column = np.concatenate([np.ones(self.data.n_users), self.data.popularity])
        return Scorer([torch.from_numpy(column)[:, None].float().to(self.device)], self.data.n_users)

    def _compute_user_ndcg(self, users: NDArray[np.int64]) -> NDArray[np.float32]:
        targets, entries = self.data.test.select_rows(users), self.data.test.locate_rows(users)[1]
        hits = build_hits(targets.users, self.target_ranks[entries], len(users), MAIN_K)
        return compute_user_metrics(hits, targets.counts, [MAIN_K])[0, :, 0].astype(np.float32)


def rank_test_targets(scorer: Scorer, data: Dataset, k: int) -> NDArray[np.int32]:
    """Return `Evaluation.target_ranks` for `scorer` on `data`, with lists of `k` items."""
    evaluation, users = Evaluation(data, [k], ProcessGroup(), scorer.device), np.flatnonzero(data.test.counts)
    chunks = tiling.split_slice(slice(0, len(users)), tiling.MAX_RANKED_USERS)
    evaluation.evaluate_scorer(scorer, "test", (users[chunk] for chunk in chunks))
    return evaluation.target_ranks

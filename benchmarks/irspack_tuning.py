"""One of irspack's models, tuned by irspack's own search. It runs in irspack's environment, without embscale.

`python -m benchmarks.irspack_tuning DIRECTORY MODEL THREADS` reads train.npz and valid.npz from there. It writes
MODEL.npz there: each user's top 20 outside those two parts, and what the search and the final fit took.
"""

import json
import logging
import sys
import time
from pathlib import Path

import numpy as np
import scipy.sparse as sp

WIDTH, K = 128, 20
TRIALS = {"iALS": 20, "RP3beta": 12, "EASE": 6}


def main(directory: Path, name: str, threads: int) -> None:
    import irspack
    import optuna

    optuna.logging.set_verbosity(logging.WARNING)
    kind, fixed = {
        "iALS": (irspack.IALSRecommender, {"n_components": WIDTH, "n_threads": threads}),
        "RP3beta": (irspack.RP3betaRecommender, {"n_threads": threads}),
        "EASE": (irspack.DenseSLIMRecommender, {}),
    }[name]
    train, valid = (sp.csr_matrix(sp.load_npz(directory / f"{part}.npz")) for part in ("train", "valid"))

    wall, cpu = time.perf_counter(), time.process_time()
    evaluator = irspack.Evaluator(valid, cutoff=K, target_metric="ndcg", n_threads=threads)
    settings, _ = kind.tune(
        train, evaluator, n_trials=TRIALS[name], tuning_random_seed=0, logger=logging.getLogger(name), **fixed
    )
    model = kind(train, **(settings | fixed)).learn()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu

    lists = np.empty((train.shape[0], K), np.int32)
    for start in range(0, len(lists), 512):
        users = np.arange(start, min(start + 512, len(lists)))
        scores = model.get_score_remove_seen(users)
        scores[valid[users].nonzero()] = -np.inf
        best = np.argpartition(-scores, K, axis=1)[:, :K]
        lists[users] = np.take_along_axis(best, np.argsort(-np.take_along_axis(scores, best, 1), axis=1), 1)
    np.savez(directory / f"{name}.npz", lists=lists, wall=wall, cpu=cpu, settings=json.dumps(settings))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))

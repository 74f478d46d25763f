"""Writes irspack.npz: the scores of irspack's iALS, EASE and RP3beta on one small matrix.

Run it with `.venv-irspack/bin/python tests/solvers/irspack_values.py`.
"""

from pathlib import Path

import irspack
import numpy as np
import scipy.sparse as sp

if __name__ == "__main__":
    random = np.random.default_rng(0)
    train = random.normal(size=(40, 3)) @ random.normal(size=(3, 25)) + random.normal(size=(40, 25)) > 1
    matrix = sp.csr_matrix(train.astype(np.float64))
    models = {
        "ials": irspack.IALSRecommender(matrix, 3, alpha0=0.2, reg=0.02, solver_type="CHOLESKY", train_epochs=500),
        "ease": irspack.DenseSLIMRecommender(matrix, reg=5),
        "rp3beta": irspack.RP3betaRecommender(matrix, alpha=1, beta=0.4),
    }
    scores = {name: np.float32(model.learn().get_score(np.arange(40))) for name, model in models.items()}
    np.savez_compressed(Path(__file__).with_name("irspack.npz"), train=train, **scores)

import numpy as np
import pytest
import torch

from embscale.config.schema import NoiseConfig
from embscale.data.noise import inject_noise
from embscale.launch.maintenance import refresh_study
from embscale.models.losses import compute_bpr_losses
from embscale.models.objectives import Objective
from embscale.ranking.scorer import Scorer
from embscale.study.store import Study
from embscale.training.diagnosis import measure_noise_fit
from embscale.training.weights import load_scorer
from tests.support import TINY, make_learner, make_random_dataset, read_results, train_in_process


def make_oracle_scorer(data, noisy_score):
    """Scores clean training pairs 5, noisy ones as told, and all others 0."""
    scores = torch.zeros(data.n_users, data.n_items).double()
    scores[data.train.users, data.train.items] = torch.where(torch.from_numpy(data.noisy), noisy_score, 5.0).double()
    return Scorer([torch.cat([scores, torch.eye(data.n_items)])], data.n_users)


@pytest.mark.parametrize(("name", "samples"), [("bpr", 1), ("sgl", 1), ("neumf", 2)])
def test_a_model_that_rejects_the_noise_drops_just_that(name, samples):
    data = inject_noise(make_random_dataset(0), NoiseConfig(ratio=0.2, kind="uniform"), 1)
    n = len(data.train)
    metrics = measure_noise_fit(
        make_oracle_scorer(data, -5.0), data, 1, n, make_learner(name, data).model.sample_losses, Objective(0.95)
    )
    assert (metrics["clean_fit"], metrics["noisy_fit"], metrics["drop_precision"]) == (1, 0, 1)
    assert metrics["drop_recall"] == pytest.approx((samples * n - int(samples * n * 0.95)) / data.noisy.sum())
    assert metrics["noisy_loss"] == pytest.approx((np.log1p(np.exp(5)) + (samples - 1) * np.log(2)) / samples)


def test_a_model_that_has_memorised_the_noise_drops_none_of_it():
    data = inject_noise(make_random_dataset(0), NoiseConfig(ratio=0.2, kind="uniform"), 1)
    metrics = measure_noise_fit(make_oracle_scorer(data, 9.0), data, 1, 50, compute_bpr_losses, Objective(0.9))
    assert (metrics["noisy_fit"], metrics["drop_precision"], metrics["drop_recall"]) == (1, 0, 0)


def test_cells_record_their_fit_and_rank_and_the_report_shows_them(tmp_path, embscale):
    sweep = *TINY, "logger=none", "model.dim=6", "trainer.max_epochs=6", "loss=default,drop", "noise.ratio=0,0.3"
    records, study = train_in_process(tmp_path, *sweep), Study.open(tmp_path)
    for record in records:
        exact = torch.linalg.svdvals(torch.cat(load_scorer(study, record).blocks, 1))
        assert record.spectrum.values == pytest.approx(exact.tolist(), rel=1e-3)
        assert 0.5 < record.fit["clean_fit"] != record.fit["noisy_fit"]
        assert ("drop_recall" in record.fit) == (record.loss == "drop")
    refresh_study(study)
    assert all(row["noise.ratio"] and 1 < float(row["effective_rank"]) < 6 for row in read_results(tmp_path))
    assert "bpr loss=drop noise.ratio=0.3 has" in embscale("report", tmp_path)
    assert {"fit", "detection", "collapse"} < {path.stem for path in tmp_path.glob("report/figures/*.png")}

import numpy as np
import pytest
import torch

from embscale.ranking.evaluation import Evaluation
from embscale.study.store import Study
from embscale.training.fused.learner import FusedLearner
from embscale.training.weights import load_scorer
from tests.support import TINY, train_in_process

QUIET = *TINY, "logger=none", "model.dim=8"


def test_it_stops_on_validation_and_tests_the_best_epoch(tmp_path):
    (long,) = train_in_process(tmp_path, *QUIET, "protocol.patience=4")
    history = long.history["valid_ndcg@20"]
    assert (long.stop_reason, long.best_epoch, long.epochs) == ("patience", np.argmax(history) + 1, long.best_epoch + 4)
    assert long.metrics["valid_ndcg@20"] == max(history)
    (short,) = train_in_process(tmp_path, *QUIET, "protocol.patience=4", f"trainer.max_epochs={long.best_epoch}")
    assert (short.stop_reason, short.metrics) == ("max_epochs", long.metrics)


def test_the_record_has_the_settings_versions_and_history(tmp_path):
    (record,) = train_in_process(tmp_path, *QUIET, "trainer.max_epochs=2", "protocol.top_k=3")
    assert record.config.model.dim == 8
    assert {"torch", "embscale", "python"} < set(record.versions)
    assert "cpu" in record.device
    assert {len(values) for values in record.history.values()} == {2}
    assert {key.partition("@")[2] for key in record.metrics} == {"3", "20"}
    assert Study.open(tmp_path).get_cell_directory(record.id).read_user_ndcg().mean() == pytest.approx(
        record.metrics["test_ndcg@20"]
    )


def test_coverage_and_popularity_are_those_of_the_test_lists(tmp_path):
    (record,) = train_in_process(tmp_path, *QUIET, "trainer.max_epochs=2")
    data = (study := Study.open(tmp_path)).load_dataset(record.data.fingerprint)
    scores = load_scorer(study, record).score_grid(torch.arange(data.n_users), torch.arange(data.n_items)).numpy()
    for part in (data.train, data.valid):
        scores[part.users, part.items] = -np.inf
    lists = np.argsort(-scores[data.test.counts > 0])[:, :5]
    assert record.metrics["test_coverage@5"] == len(np.unique(lists)) / data.n_items
    assert record.metrics["test_popularity@5"] == pytest.approx(data.popularity[lists].mean())


def test_valid_users_does_not_limit_the_test(tmp_path, monkeypatch):
    ranked, add = {"valid": set(), "test": set()}, Evaluation.add_users
    monkeypatch.setattr(
        Evaluation, "add_users", lambda self, s, part, users: ranked[part].update(users) or add(self, s, part, users)
    )
    train_in_process(tmp_path, *QUIET, "trainer.max_epochs=3", "protocol.valid_users=10")
    assert (len(ranked["valid"]), len(ranked["test"])) == (10, 60)


def test_the_monitored_metric_selects_the_best_epoch(tmp_path):
    sweep = *QUIET, "trainer.max_epochs=8", "protocol.monitor=valid_ndcg@20,valid_hit@3"
    by_ndcg, by_hit = train_in_process(tmp_path, *sweep)
    assert by_hit.best_epoch == np.argmax(by_hit.history["valid_hit@3"]) + 1 != by_ndcg.best_epoch


def test_divergence_is_recorded(tmp_path):
    (record,) = train_in_process(tmp_path, *TINY[:-1], "logger=none", "protocol.lr=1e30")
    assert (record.status, record.stop_reason, record.metrics) == ("failed", "diverged", {})


@pytest.mark.parametrize(
    ("step", "reason"), [(lambda *_: np.empty(2**60, bool), "out_of_memory"), (lambda *_: 1 / 0, "error")]
)
def test_a_failure_is_recorded_and_then_retried(tmp_path, monkeypatch, step, reason):
    with monkeypatch.context() as patch:
        patch.setattr(FusedLearner, "step", step)
        (record,) = train_in_process(tmp_path, *QUIET, "trainer.max_epochs=1")
    assert (record.status, record.stop_reason) == ("failed", reason)
    assert "Traceback" in Study.open(tmp_path).get_cell_directory(record.id).log.read_text()
    (record,) = train_in_process(tmp_path, *QUIET, "trainer.max_epochs=1")
    assert (record.status, record.message) == ("done", None)

"""Sweepers from other plugins."""

import re
import shlex

import pytest
import yaml

from tests.support import ROOT, TINY, read_results, run_training

pytestmark = pytest.mark.slow


def test_the_manuals_optuna_example_maximizes_the_validation_score(tmp_path):
    manual = (ROOT / "docs/configuration.md").read_text().replace("\\\n", "")
    (command,) = re.findall(r"python train\.py (-m hydra/sweeper=optuna .*)", manual)
    # The direction is left out too, since the default must be to maximize.
    arguments = [word for word in shlex.split(command) if not re.match(r"dataset=|.*(direction|n_trials)=", word)]
    small = *TINY[:-1], "trainer.max_epochs=2", "logger=none", "hydra.sweeper.n_trials=4", "hydra.sweeper.n_jobs=3"
    output = run_training(*arguments, *small, cwd=tmp_path)

    (study,) = tmp_path.glob("multirun/*")
    rows = read_results(study)
    assert len({row["valid_ndcg@20"] for row in rows}) == 4
    best = max(rows, key=lambda row: float(row["valid_ndcg@20"]))
    (result,) = (yaml.safe_load(path.read_text()) for path in study.glob("launches/*/optimization_results.yaml"))
    assert result["best_value"] == float(best["valid_ndcg@20"])
    assert result["best_params"]["protocol.lr"] == float(best["protocol.lr"])
    assert f"Best value: {result['best_value']}" in output

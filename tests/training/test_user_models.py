"""Users' models, losses and DataModules, starting from the manual's examples as they are written."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F

import embscale as package
from embscale.data.datamodule import InteractionBatch
from embscale.data.sampling import draw_negatives, draw_triples
from embscale.models.context import Context
from embscale.runtime.errors import UserError
from embscale.study.store import Study
from embscale.training.fitting import fit_model
from embscale.training.plans import FixedEpochs
from embscale.training.worker_env import WorkerEnv
from tests.support import (
    ROOT,
    TINY,
    compose_settings,
    edit_example,
    make_random_dataset,
    prepare_cells,
    read_results,
    read_wandb_runs,
    run_training,
    train_in_process,
    unload_examples,
)

QUICK = *TINY, "logger=none", "trainer.max_epochs=3", "model.dim=8"
LEARNABLE = (
    "dataset.tastes.users=200",
    "dataset.tastes.items=100",
    "dataset.tastes.per_user=25",
    "dataset.tastes.rank=3",
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("examples")]


@pytest.fixture
def per_sample_cosine(examples):
    edit_example("cosine.py", "batch.positives)\n", 'batch.positives, reduction="none")\n')


def test_a_models_steps_are_those_of_a_plain_loop():
    (cell,) = prepare_cells("study", *QUICK, "model=cosine", "trainer.keep_weights=all", config_dir="mine")
    data = cell.study.load_dataset(cell.data.fingerprint)
    torch.manual_seed(1)
    model = importlib.import_module("cosine").Cosine(data, 8)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for epoch in range(2):
        for ids in torch.from_numpy(draw_triples(data, 1, epoch)).long().split(128, 1):
            optimizer.zero_grad()
            users, items = model.embed()
            F.cross_entropy(users[ids[0]] @ items.T / 0.2, ids[1] - data.n_users).backward()
            optimizer.step()
    actual = fit_model(cell, data, WorkerEnv(1), FixedEpochs(2)).vectors
    np.testing.assert_allclose(np.vstack(actual), torch.cat(model.embed()).detach(), atol=1e-5)


@pytest.mark.parametrize(("overrides", "negative_count"), [([], 4), (["protocol.negatives=3"], 3)])
def test_a_model_sees_no_held_out_pair_and_gets_its_negatives(overrides, negative_count):
    class Spy(package.Model):
        n_negatives = 4
        embed = loss = None

        def __init__(self, data, dim):
            super().__init__()
            self.data = data

    data = make_random_dataset(0, density=0.9)
    model = Spy.from_config(compose_settings(*overrides), Context(data, 4, seed=1, tile=4), {})
    users, positives, negatives = InteractionBatch.from_node_ids(*model.training_setup.sampler.iter_batches(0), 30)
    assert (len(model.data.valid), len(model.data.test), negatives.shape) == (0, 0, (len(data.train), negative_count))
    seen = data.train.select_rows(users.numpy())
    assert seen.contains_items(positives[:, None].numpy()).all()
    assert not seen.contains_items(negatives.numpy()).any()
    counts = np.bincount(draw_negatives(data, np.zeros(1, np.int32), 40_000, 1, 0)[0], minlength=40)
    assert counts[counts > 0] == pytest.approx(40_000 / (40 - data.train.counts[0]), rel=0.1)


@pytest.mark.usefixtures("per_sample_cosine")
def test_a_users_loss_applies_to_every_kind_of_model():
    """With beta = 0 every weight is 1, so the result is that of the model's own loss."""
    edit_example("blocks.py", "batch, scores)", "batch)")  # as an earlier manual showed it
    sweep = *TINY, "logger=none", "model.dim=8", "model=sgl,cosine,cosine_bpr", "trainer.max_epochs=1"
    default = train_in_process("study", *sweep, config_dir="mine")
    weighted = train_in_process("study", *sweep, "loss=my_reweighted", "loss.beta=0,1", config_dir="mine")
    assert [record.optimization for record in weighted[::2]] == ["fused", "automatic", "fused"]
    for expected, neutral, other in zip(default, weighted[::2], weighted[1::2], strict=True):
        assert neutral.history["loss"] == pytest.approx(expected.history["loss"], rel=1e-5)
        assert other.history["loss"][0] < 0.95 * expected.history["loss"][0]


def test_a_losss_parameters_are_trained():
    edit_example(
        "reweighted.py", "self.beta = beta", "self.beta, self.shift = beta, torch.nn.Parameter(torch.ones(()))"
    )
    edit_example("reweighted.py", ".mean()", ".mean() * 0 + self.shift**2")
    (record,) = train_in_process("study", *QUICK, "loss=my_reweighted", config_dir="mine")
    assert "has parameters" in record.optimization_reason
    assert record.history["loss"][-1] < 0.8 * record.history["loss"][0]


def test_a_block_model_can_use_hooks_and_log():
    hook = "    def on_train_epoch_start(self):\n        self.limit = self.trainer.max_epochs\n\n    def embed"
    edit_example("blocks.py", "    def embed", hook)
    edit_example(
        "blocks.py",
        "        lengths = sums",
        '        self.log("step_plus_limit", self.global_step + self.limit)\n        lengths = sums',
    )
    (record,) = train_in_process("study", *QUICK[:-3], *QUICK[-2:], "model=cosine_bpr", config_dir="mine")
    logged = pd.DataFrame(read_wandb_runs("study")[0]["history"])["step_plus_limit"].dropna()
    assert logged.tolist() == [step + 3 for step in range(3 * -(-record.data.train // 128))]


@pytest.fixture
def clicks(examples):
    rng = np.random.default_rng(0)
    columns = {"user": rng.integers(40, size=900), "item": rng.integers(50, size=900), "year": [2019, 2021, 2025] * 300}
    (table := pd.DataFrame(columns)).to_csv("clicks.csv", index=False)
    return table


def test_a_users_datamodule_supplies_the_data(clicks):
    sweep = "dataset=recent", "dataset.since=2020,2024", "logger=none", "trainer.max_epochs=1"
    for record, since in zip(train_in_process("study", *sweep, config_dir="mine"), (2020, 2024), strict=True):
        assert (record.status, record.optimization) == ("done", "fused")
        assert record.data.interactions == len(clicks[clicks.year >= since].drop_duplicates(["user", "item"]))


@pytest.mark.usefixtures("clicks")
def test_a_users_loader_supplies_the_batches():
    loader = "    def train_dataloader(self):\n        return iter([next(iter(super().train_dataloader()))] * 3)\n\n"
    edit_example("recent.py", "    def read_interactions", loader + "    def read_interactions")
    sweep = "dataset=recent", "logger=csv", "trainer.max_epochs=1"
    (record,) = train_in_process("study", *sweep, config_dir="mine")
    assert record.optimization_reason == "RecentClicks defines train_dataloader"
    assert pd.read_csv(*Path("study").glob("cells/*/csv/*/metrics.csv")).dropna(subset="train_loss").step.tolist() == [
        2
    ]


@pytest.mark.usefixtures("clicks")
def test_a_split_that_is_edited_in_memory_is_refused():
    setup = (
        "    def setup(self, stage):\n        super().setup(stage)\n        self.dataset = copy.copy(self.dataset)\n\n"
    )
    edit_example("recent.py", "    def read_interactions", setup + "    def read_interactions")
    edit_example("recent.py", "import pandas", "import copy\nimport pandas")
    with pytest.raises(UserError, match="override read_interactions"):
        prepare_cells("study", "dataset=recent", config_dir="mine")


@pytest.mark.parametrize(("model", "dim"), [("cosine", 32), ("cosine_bpr", 300), ("pure_svd", 3)])
def test_an_example_learns_and_is_served(model, dim, embscale):
    sweep = (
        *LEARNABLE,
        f"model={model}",
        f"model.dim={dim}",
        "protocol.lr=0.03",
        "protocol.batch_size=256",
        "logger=none",
    )
    (record,) = train_in_process("study", *sweep, "trainer.max_epochs=12", config_dir="mine")
    assert record.metrics["test_ndcg@20"] > 1.3 * record.popular["test_ndcg@20"]
    assert record.fit["clean_fit"] > 0.7
    if model != "cosine_bpr":
        Path(f"{model}.py").unlink()
        unload_examples()
    embscale("export", "study", "--out", "model")
    lengths = np.linalg.norm(np.load("model/users.npy"), axis=1)
    assert model == "pure_svd" or lengths == pytest.approx(1, abs=1e-5)
    assert "rank" in embscale("recommend", "study", "--user", 3)


def test_standard_callbacks_and_loggers(tmp_path):
    lightning = "+callbacks.{}._target_=pytorch_lightning.callbacks.{}".format
    stop = lightning("stop", "EarlyStopping"), "+callbacks.stop.monitor=train_loss", "+callbacks.stop.mode=max"
    others = (
        lightning("save", "ModelCheckpoint"),
        lightning("rate", "LearningRateMonitor"),
        lightning("bar", "TQDMProgressBar"),
    )
    for record in train_in_process("study", *TINY, "model=bpr,cosine", "logger=csv", *stop, *others, config_dir="mine"):
        assert (record.stop_reason, record.epochs) == ("callback", 4)
        directory = Study.open("study").get_cell_directory(record.id).path / "csv/version_0"
        table = pd.read_csv(directory / "metrics.csv")
        for logged, stored in (("valid_ndcg@20", "valid_ndcg@20"), ("train_loss", "loss")):
            assert table[logged].dropna().tolist() == pytest.approx(record.history[stored])
        assert table["test_recall@5"].dropna().tolist() == pytest.approx([record.metrics["test_recall@5"]])
        assert table.filter(like="lr-").max().max() == 0.02
        saved = torch.load(*directory.glob("checkpoints/*.ckpt"), weights_only=True)
        assert saved["global_step"] == 4 * -(-record.data.train // 128)
        assert {weight.shape[1] for weight in saved["state_dict"].values()} == {64}
    (record,) = train_in_process("board", *TINY, "logger=tensorboard", "trainer.max_epochs=1")
    assert any(b"valid_ndcg" in path.read_bytes() for path in Path("board").glob("cells/*/tensorboard/*/events.*"))


@pytest.mark.usefixtures("per_sample_cosine")
def test_ddp_gives_one_devices_results():
    sweep = *QUICK, "model=cosine", "protocol.l2=0", "loss=my_reweighted"
    run_training("--config-dir", "mine", *sweep, "trainer=ddp", "trainer.devices=3", "study=several")
    ((single,), (several,)) = train_in_process("one", *sweep, config_dir="mine"), Study.open("several").read_records()
    assert (several.id, several.device[:3]) == (single.id, "3 x")
    assert several.history["loss"] == pytest.approx(single.history["loss"], rel=1e-5)
    assert several.metrics == pytest.approx(single.metrics, abs=1e-4)


def test_a_class_from_a_notebook(embscale):
    """Like a notebook's, the code of `python -c` has no file. Only the first run needs to send it to workers."""
    in_process = (
        f"import sys; sys.path.append({str(ROOT)!r})\n"
        "import embscale.api.functions, tests.support\n"
        "embscale.api.functions.WorkerPool = tests.support.InProcessExecutor\n"
    )
    sweep = f"print(len(embscale.sweep(None, *{QUICK}, model=[Cosine, 'bpr'])))\n"
    sweep += f"embscale.sweep(None, *{QUICK}, 'model.temperature=0.5', model=Cosine)"
    code = (
        Path("cosine.py").read_text().replace("F.cross_entropy", "CRITERION")
        + "CRITERION = nn.CrossEntropyLoss()\n"
        + sweep
    )
    Path("cosine.py").unlink()
    printed = [
        subprocess.check_output([sys.executable, "-c", text], text=True)
        for text in (code, in_process + code, in_process + code.replace(".T /", ".T *"))
    ]
    assert [re.findall(r"(\d) to train", text) for text in printed] == [["2", "1"], ["0", "0"], ["1", "1"]]
    assert [row["status"] for row in read_results("multirun/default")] == ["done"] * 5
    assert "rank" in embscale("recommend", "--model", "cosine", "--user", 3)
    assert "users.npy" in embscale("refit", "--model", "cosine", "--out", "model")


def test_the_plans_memory_is_near_a_models_peak():
    run_training(
        "--config-dir", "mine", "model=cosine", "model.dim=32768", "dataset.tastes.per_user=4", "trainer.max_epochs=2"
    )
    (record,) = Study.open("multirun/default").read_records()
    assert record.peak_bytes > 2**31
    assert 0.9 < record.planned_bytes / record.peak_bytes < 1.5

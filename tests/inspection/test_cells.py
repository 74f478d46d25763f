"""What inspection refuses before a sweep starts, and what it decides for the plan."""

from pathlib import Path

import pytest

from embscale.runtime.errors import UserError
from tests.support import TINY, edit_example, prepare_cells

QUICK = *TINY, "logger=none", "trainer.max_epochs=3", "model.dim=8"

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("examples")]


def prepare_cell(*overrides):
    return prepare_cells("study", *QUICK, *overrides, config_dir="mine")[0]


@pytest.mark.parametrize(
    ("change", "overrides", "message"),
    [
        (
            ('return block.table("embedding")', 'return torch.nn.functional.normalize(block.table("embedding"))'),
            "",
            "`embed` between one block",
        ),
        (('"embedding", batch.nodes)', '"embedding", batch.nodes).softmax(1)'), "", "`block_sums` between one block"),
        (
            ("[batch.triples.rows]", '[batch.ids % len(sums["squares"])]'),
            "protocol.batch_size=8",
            "its batch's rows only",
        ),
        (("sums[", "summs["), "", r"NameError: .*summs.* \(line 18 of blocks.py\)"),
        (("def embed", "def embedding"), "", "must define embed"),
        (("", ""), "loss=softmax", "cannot take loss=softmax"),
    ],
)
def test_a_block_model_that_is_inconsistent_is_refused_with_the_cause(change, overrides, message):
    edit_example("blocks.py", *change)
    with pytest.raises(UserError, match=message):
        prepare_cells("study", *TINY[:3], "model=cosine_bpr", *overrides.split(), config_dir="mine")
    assert not Path("study").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model=cosine trainer=sharded", "whose code sees whole rows: use trainer=ddp"),
        ("model=cosine loss=drop", "one number per sample for loss=drop"),
        ("model=cosine model.temperature=hot", "model.temperature=hot is invalid"),
        ("model=cosine loss=truncated", "one number per sample for loss=truncated"),
        ("loss=truncated loss.drop_rate=1", "loss.drop_rate=1 is invalid"),
        ("loss=my_reweighted +loss.gamma=1", "loss.gamma is not a setting"),
        ("loss=my_reweighted loss._target_=cosine.Cosine", "not a subclass of embscale.Loss"),
        ("optimizer=sgd +optimizer.speed=1", "optimizer=sgd cannot be created.*speed"),
        ("scheduler=plateau scheduler.factor=2", "scheduler=plateau cannot be created"),
        ("trainer=sharded trainer.gradient_clip_val=1", "by their own norm"),
        ("trainer.precision=bf16-true", "use bf16-mixed"),
        ("model=pure_svd trainer=ddp", "solved in one process"),
        ("model=neumf loss=softmax", "cannot take loss=softmax"),
        (
            "+callbacks.stop._target_=pytorch_lightning.callbacks.EarlyStopping",
            "callbacks.stop cannot be created.*monitor",
        ),
        ("+callbacks.stop._target_=pathlib.Path", "not a Callback"),
    ],
)
def test_what_a_model_cannot_take_is_refused_before_training(overrides, message):
    with pytest.raises(UserError, match=message):
        prepare_cell(*overrides.split())


def test_a_solver_takes_no_setting_of_the_training_loop():
    assert prepare_cell("model=pure_svd", "loss=drop").id == prepare_cell("model=pure_svd", "protocol=scaled").id


def test_the_plan_counts_what_a_model_computes():
    data = "dataset.tastes.users=300", "dataset.tastes.items=3000", "model=cosine", "model.dim=1000"
    (cell,) = prepare_cells("study", *data, config_dir="mine")
    weights, logits = 4 * 1000 * cell.workload.nodes, 4 * 2048 * cell.data.items
    assert 5 * weights + 2 * logits < cell.workload.footprint.memory < 15 * weights + 4 * logits


@pytest.mark.parametrize(
    ("change", "overrides", "message"),
    [
        (("reweighted.py", ").mean()", ")"), "loss=my_reweighted", "must return the batch's mean"),
        (("reweighted.py", "scores[1]", "scores[2]"), "loss=my_reweighted", r"IndexError.*line 12 of reweighted.py"),
        (
            ("cosine.py", "    def embed", "    def configure_optimizers(self): ...\n\n    def embed"),
            "model=cosine optimizer=sgd",
            "would ignore the `optimizer` settings",
        ),
    ],
)
def test_a_mistake_in_a_loss_or_an_ignored_setting_is_refused(change, overrides, message):
    edit_example(*change)
    with pytest.raises(UserError, match=message):
        prepare_cell(*overrides.split())


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("model=sgl loss=truncated protocol.negatives=2 protocol.monitor=recall@5 trainer.precision=tf32", None),
        ("model=cosine", "cosine is an embscale.Model"),
        ("trainer.gradient_clip_val=2", "trainer.gradient_clip_val=2.0"),
        ("optimizer.weight_decay=0.1", "optimizer=adam is not the protocol's Adam"),
        ("scheduler=cosine", "scheduler=cosine"),
        ("+callbacks.timer._target_=pytorch_lightning.callbacks.Timer", "callbacks.timer is set"),
    ],
)
def test_a_setting_that_can_observe_steps_prevents_the_fused_step(overrides, reason):
    assert prepare_cell(*overrides.split()).config.model.footprint.unfused_reason == reason


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("/ self.temperature", "/ torch.log(lengths[0].log().abs() + 2)", None),
        ("/ self.temperature", "/ (1 + self.global_step)", "CosineBPR uses .global_step"),
        ("        lengths = sums", "        self.log('one', 1.0)\n        lengths = sums", "CosineBPR uses .log"),
        (
            "    def embed",
            "    def on_after_backward(self): ...\n\n    def embed",
            "CosineBPR defines on_after_backward",
        ),
        ("= temperature", "= torch.nn.Parameter(torch.tensor(temperature))", "the model or the loss has parameters"),
    ],
)
def test_code_that_can_observe_steps_prevents_the_fused_step(old, new, reason):
    edit_example("blocks.py", old, new)
    actual = prepare_cell("model=cosine_bpr").config.model.footprint.unfused_reason
    assert actual.startswith(reason) if reason else actual is None

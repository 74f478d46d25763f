import inspect
import re
from collections import Counter

import pytest
from hydra import compose as hydra_compose
from hydra import initialize_config_dir
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from pytorch_lightning import Trainer

from embscale.config.ellipsis import expand_ellipsis
from embscale.config.jobs import compose_jobs, validate_config
from embscale.config.options import CONFIG_DIRECTORY, load_option
from embscale.config.trainer import RESERVED_ARGUMENTS, LightningArguments, TrainerConfig
from embscale.runtime.errors import UserError
from embscale.solvers.base import get_default_settings
from embscale.solvers.families import SOLVERS
from tests.support import check_models


@pytest.mark.parametrize(
    ("key", "values", "expected"),
    [
        ("model.dim", [2, 4, "...", 65536], [2**n for n in range(1, 17)]),
        ("embedding_dim", [1, 2, "...", 8], [1, 2, 4, 8]),
        ("seed", [1, 2, "...", 8], [1, 2, 3, 4, 5, 6, 7, 8]),
        ("model.dim", [2, 4, 6, "...", 16], [2, 4, 6, 8, 10, 12, 14, 16]),
        ("seed", [1, 2, 4, "...", 16], [1, 2, 4, 8, 16]),
        ("model.dim", [10, 20, "...", 50], [10, 20, 30, 40, 50]),
        ("model.dim", [64, 32, "...", 4], [64, 32, 16, 8, 4]),
        ("model.dim", [2, 4, "...", 16, 100, 200, "...", 800], [2, 4, 8, 16, 100, 200, 400, 800]),
        ("loss.save_ratio", [0.95, 0.9, "...", 0.8], [0.95, 0.9, 0.85, 0.8]),
        ("protocol.lr", [1e-4, 1e-3, "...", 0.1], [1e-4, 1e-3, 1e-2, 0.1]),
        ("protocol.l2", [0, 0.1, "...", 0.3], [0, 0.1, 0.2, 0.3]),
    ],
)
def test_ellipsis(key, values, expected):
    assert expand_ellipsis(key, values) == expected


@given(first=st.integers(1, 50), ratio=st.integers(2, 5), terms=st.integers(3, 9))
def test_any_ratio_of_widths(first, ratio, terms):
    series = [first * ratio**n for n in range(terms)]
    assert expand_ellipsis("model.dim", [*series[:2], "...", series[-1]]) == series


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model.dim=2,4,...,65534", "nearest ends are 32768 and 65536"),
        ("model.dim=2,...,8", "needs two numbers before it"),
        ("model.dim=2,4,...", "needs two numbers before it and one after"),
        ("model=bpr,sgl,...,neumf", "needs two numbers"),
        ("seed=3,2,...,9", "do not move toward 9"),
        ("seed=range(1,300) model.dim=range(1,300)", "the limit is 50,000"),
        ("modle=bpr", "modle is not a setting. Did you mean model?"),
        ("lr=0.1", "Did you mean protocol.lr?"),
        ("model.dmi=3", "Did you mean model.dim?"),
        ("model=bpr,sgl model.layers=2", "model.layers is not a setting of model=bpr"),
        ("+protocol.momentum=1", "protocol.momentum is not a setting"),
        ("+model.momentum=1", "model.momentum is not a setting"),
        ("model=bp", "choose from bpr, "),
        ("dataset=clicks.csv", "pass dataset=file dataset.path=FILE"),
        ("model.dim=8,0", "model.dim=0 is invalid"),
        ("embedding_dim=2.5", "embedding_dim=2.5 is invalid"),
        ("embedding_dim=2,4 model.dim=8", "are one setting"),
        ("seed=true", "should be a number"),
        ("protocol.lr=nan", "protocol.lr=nan is invalid"),
        ("loss=drop loss.save_ratio=1.5", "loss.save_ratio=1.5 is invalid"),
        ("model=sgl model.temperature=0", "model.temperature=0 is invalid"),
        ("model=sgl model.augment=edges", "'edge_dropout'"),
        ("model=neumf model.hidden=[]", "model.hidden=[] is invalid"),
        ("model._target_=nowhere.Model", "cannot be imported"),
        ("trainer.num_nodes=2", "trainer.num_nodes cannot be set: the launcher derives it"),
        ("+trainer.logger=false", "trainer.logger cannot be set"),
        ("trainer.gradient_clip=1", "Did you mean trainer.gradient_clip_val?"),
        ("trainer.limit_train_batches=1.5", "trainer.limit_train_batches=1.5 is invalid"),
        ("trainer.fast_dev_run=maybe", "trainer.fast_dev_run=maybe is invalid"),
        ("trainer.fused_step=true", "should be 'auto' or False"),
        ("trainer.check_val_every_n_epoch=5 trainer.max_epochs=4", "exceeds trainer.max_epochs=4"),
        ("protocol.monitor=test_ndcg@20", "should be a validation metric"),
        ("protocol.negatives=0", "protocol.negatives=0 is invalid"),
        ("optimizer.lr=0.1", "the learning rate of every optimizer is protocol.lr"),
        ("optimizer.amsgrad=true", "write +optimizer.amsgrad=VALUE"),
        ("+scheduler.gamma=0.5", "scheduler=none has no _target_"),
        ("loss.name=mine", "loss=mine needs a _target_"),
        ("+loss.temperature=1", "loss.temperature is not a setting"),
        ("trainer.devices=2", "add trainer=ddp or trainer=sharded"),
        ("dataset=file", "needs dataset.path"),
        ("dataset.path=clicks.csv", "add dataset=file"),
        ("dataset.encoding=klingon", "should be a text encoding"),
        ("model.dim=2, 4", "remove any spaces"),
    ],
)
def test_invalid_overrides_get_a_one_line_error(arguments, message):
    with pytest.raises(UserError, match=re.escape(message)) as error:
        check_models(arguments.split())
    assert "\n" not in str(error.value)


def test_a_mistyped_experiment_is_named_among_other_settings(embscale):
    assert "choose from choose_width" in embscale("train", "experiment=choose-width", "dataset.path=a.csv", expect=2)


def test_jobs_are_what_hydra_would_compose():
    jobs = compose_jobs(
        ["model=lightgcn,sgl", "model.layers=1", "embedding_dim=2,4,…,8", "loss=drop", "protocol.top_k=[1,3]"]
    )
    assert [job.config.model.dim for job in jobs] == [2, 4, 8] * 2
    with initialize_config_dir(str(CONFIG_DIRECTORY), version_base="1.3"):
        assert [validate_config(hydra_compose("config", list(job.overrides))) for job in jobs] == [
            job.config for job in jobs
        ]


def test_lightning_gets_only_the_arguments_that_are_set():
    def get_arguments(*overrides):
        return compose_jobs(overrides)[0].config.trainer.lightning_arguments

    neutral = "trainer.limit_train_batches=1.0", "trainer.max_steps=-1", "trainer.fast_dev_run=false"
    assert get_arguments(*neutral, "trainer.precision=tf32") == {}
    arguments = get_arguments("trainer.limit_train_batches=1", "+trainer.profiler=simple", "trainer.precision=bf16")
    assert arguments == {"limit_train_batches": 1, "profiler": "simple", "precision": "bf16-mixed"}
    assert type(arguments["limit_train_batches"]) is int  # 1.0 would mean every batch


def test_every_argument_of_lightnings_trainer_is_a_setting_or_reserved():
    parameters = set(inspect.signature(Trainer).parameters)
    assert parameters - {*TrainerConfig.model_fields} == {*RESERVED_ARGUMENTS}
    assert {*LightningArguments.model_fields} <= parameters
    assert {*TrainerConfig.model_fields} == {*load_option("trainer", "default")}


def test_the_monitored_cutoff_is_measured():
    protocol = compose_jobs(["protocol.monitor=Recall@7", "protocol.top_k=3"])[0].config.protocol
    assert (protocol.monitor, protocol.top_k) == ("valid_recall@7", (3, 7, 20))


def test_the_command_line_replaces_an_experiments_axis():
    assert {job.config.model.dim for job in compose_jobs(["experiment=demo", "model.dim=5"])} == {5}


@pytest.mark.parametrize("name", ["007", "my data (1).csv", "données/クリック.csv", "it's=a[b]", "1e3", "~x"])
def test_paths_are_kept_verbatim(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = compose_jobs(["dataset=file", f"dataset.path={name}", f"study={name}"])[0].config
    assert config.dataset.path == config.study == str(tmp_path / name)


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, id=f"{path.parent.name}={path.stem}", marks=[pytest.mark.slow] * path.match("experiment/*"))
        for path in sorted(CONFIG_DIRECTORY.glob("[!h]*/*.yaml"))
    ],
)
def test_every_shipped_option_composes(path):
    needs_file = path.stem in ("file", "choose_width")
    overrides = [f"{path.parent.name}={path.stem}", "model.dim=2", "seed=1", *["dataset.path=x"] * needs_file]
    if path.parent.name == "experiment" and not needs_file:  # each further choice of groups costs a composition
        datasets = OmegaConf.load(path).hydra.sweeper.params.get("dataset", "synthetic")
        assert all(load_option("dataset", name) for name in datasets.split(","))
        overrides.append("dataset=synthetic")
    assert check_models(overrides)


@pytest.mark.parametrize("name", SOLVERS)
def test_a_solvers_config_has_the_defaults_that_the_search_starts_from(name):
    assert compose_jobs([f"model={name}"])[0].config.model.arguments == get_default_settings(SOLVERS[name])


def test_a_config_dir_cannot_be_shadowed_by_a_shipped_file(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/bpr.yaml").write_text("dim: 3")
    with pytest.raises(UserError, match="give it another name"):
        compose_jobs([], str(tmp_path))


def test_the_families_experiment_tunes_every_model_at_every_width():
    configs = [job.config for job in compose_jobs(["experiment=families", "dataset=synthetic", "noise.ratio=0"])]
    tried = Counter((config.model.name, config.model.dim) for config in configs)
    assert len({name for name, _ in tried}) == 7
    assert len(tried) == 7 * len({dim for _, dim in tried})
    assert min(tried.values()) >= 3


def test_an_experiment_may_join_grids():
    def get_save_ratios(*arguments):
        jobs = compose_jobs(["experiment=figure7", "dataset=synthetic", "seed=1", "model.dim=8", *arguments])
        return [job.config.loss.arguments.get("save_ratio") for job in jobs]

    assert get_save_ratios() == [None, 0.95, 0.9, 0.85, 0.8]
    assert get_save_ratios("loss.save_ratio=0.5") == [None, 0.5]
    assert len(compose_jobs(["experiment=noise", "model=bpr", "model.dim=8"])) == 9

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from embscale.data.merging import merge_parts
from embscale.launch.maintenance import refresh_study
from embscale.runtime.errors import UserError
from embscale.study.labels import build_labels, find_differing_keys, find_distinguishing_settings
from embscale.study.store import Study
from tests.support import TINY, prepare_cells, read_results


@pytest.fixture
def clicks(tmp_path):
    (path := tmp_path / "clicks.csv").write_text("user,item\n" + "".join(f"{n % 5},{n}\n" for n in range(40)))
    return path


@pytest.mark.slow
def test_identity_is_what_can_change_the_result(tmp_path, clicks):
    def get_ids(*overrides, path=clicks):
        (planned,) = prepare_cells(tmp_path / "study", "dataset=file", f"dataset.path={path}", "model=sgl", *overrides)
        return planned.id, planned.curve

    base = get_ids()
    (moved := tmp_path / "moved.tsv").write_text(clicks.read_text().replace(",", "\t"))
    same = [
        "model.dim=64",
        "trainer=ddp",
        "trainer.threads=3",
        "logger=none",
        "model.layers=3.0",
        "protocol.top_k=[50]",
        "protocol.valid_users=1000",
        "noise.kind=popularity",
        "optimizer.eps=1e-8",
        "protocol.monitor=ndcg@20",
        "trainer.precision=32-true",
        "trainer.accumulate_grad_batches=1",
        "trainer.limit_train_batches=1.0",
        "trainer.gradient_clip_algorithm=value",
        "trainer.profiler=simple",
    ]
    assert {get_ids(path=moved), *map(get_ids, same)} == {base}
    assert get_ids("embedding_dim=8") == get_ids("model.dim=8")
    replicates = [get_ids(setting) for setting in ("model.dim=8", "seed=2", "dataset.split_seed=1")]
    assert len({base, *replicates}) == 4
    assert {curve for _, curve in replicates} == {base[1]}
    others = ["loss=drop", "model.ssl_weight=0", "protocol.l2=1e-5", "trainer.max_epochs=9", "trainer.precision=tf32"]
    others += ["optimizer=adamw", "optimizer.eps=1e-6", "scheduler=cosine", "protocol.negatives=2"]
    others += ["protocol.monitor=recall@20", "trainer.gradient_clip_val=1", "trainer.limit_train_batches=1"]
    others += ["trainer.fast_dev_run=true", "trainer.fused_step=false"]
    changed = [*map(get_ids, others), get_ids("dataset.sample_users=0.5"), get_ids("dataset.split=leave_one_out")]
    clicks.write_text(clicks.read_text() + "1,99\n")
    assert len({curve for _, curve in (base, *changed, get_ids())}) == len(changed) + 2


def test_identity_stays_what_stored_studies_have(tmp_path, clicks):
    """A changed id would make every stored study train its cells again."""
    cells = prepare_cells(tmp_path / "study", "dataset=file", f"dataset.path={clicks}", "model=bpr,neumf,lightgcn,sgl")
    assert [cell.id for cell in cells] == [
        "bpr-64-1-0d40364998ed66aa",
        "neumf-64-1-701f96234a28d940",
        "lightgcn-64-1-6c0befe8a8b35fe8",
        "sgl-64-1-a49059384d570673",
    ]


def test_results_gain_a_column_for_each_setting_that_differs(tmp_path):
    for cell in prepare_cells(tmp_path, *TINY[:-1], "model=bpr,lightgcn", "protocol.lr=0.1,0.2", "dataset.name==cmd()"):
        cell.directory.path.mkdir()
        cell.record_status("incomplete")
    refresh_study(Study.open(tmp_path))
    rows = read_results(tmp_path)
    required = (
        "dataset model loss dim seed status stop_reason best_epoch epochs valid_ndcg@20 test_ndcg@20 test_recall@20"
    )
    assert list(rows[0])[:15] == [*required.split(), "seconds", "peak_bytes", "protocol.lr"]
    assert [key for key in rows[0] if "." in key] == ["protocol.lr"]
    assert sorted(row["protocol.lr"] for row in rows) == ["0.1", "0.1", "0.2", "0.2"]
    assert rows[0]["dataset"] == "'=cmd()"


def test_optimizers_and_trainer_arguments_appear_in_columns_settings_and_labels(tmp_path):
    sweeps = ["optimizer=adam,sgd"], ["+optimizer.amsgrad=true"], ["scheduler=cosine", "trainer.gradient_clip_val=2"]
    for cell in (cell for sweep in sweeps for cell in prepare_cells(tmp_path, *sweep)):
        cell.directory.path.mkdir()
        cell.record_status("incomplete")
    records = refresh_study(Study.open(tmp_path)).records
    columns = "optimizer.name", "optimizer.amsgrad", "scheduler.name", "trainer.gradient_clip_val"
    assert {row["settings"]: [row[key] for key in columns] for row in read_results(tmp_path)} == {
        "": ["adam", "", "none", ""],
        "optimizer=sgd": ["sgd", "", "none", ""],
        "optimizer.amsgrad=true": ["adam", "True", "none", ""],
        "scheduler=cosine trainer.gradient_clip_val=2": ["adam", "", "cosine", "2.0"],
    }
    assert len({*build_labels(records).values()}) == 4


def test_a_solver_ignores_the_settings_of_training_in_steps(tmp_path):
    ignored = "optimizer=sgd", "scheduler=plateau", "protocol.negatives=3", "trainer.gradient_clip_val=1"
    plain, other = (prepare_cells(tmp_path, *TINY[:3], "model=svd", *overrides)[0] for overrides in ((), ignored))
    assert plain.id == other.id


def test_a_newer_format_and_a_foreign_table_are_not_overwritten(tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(UserError, match="not a study's"):
        Study.create(tmp_path)
    marker = Study.create(tmp_path / "study").path / "study.json"
    assert json.loads(marker.read_text()) == {"format": 2}
    marker.write_text('{"format": 3}')
    with pytest.raises(UserError, match="upgrade embscale"):
        Study.open(tmp_path / "study")


def test_a_study_of_format_1_opens(tmp_path, embscale):
    """The stored study is as release 0.1.0 wrote it. Never regenerate it."""
    study = shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "study")
    assert "1 done" in embscale("status", study)
    assert "lightgcn" in embscale("report", study)
    assert embscale("recommend", study, "--user", 3, "-k", 2).split()[3:9] == ["1", "0", "0.0841", "2", "7", "0.0750"]


def test_a_launch_adds_the_events_to_a_study_of_format_1(tmp_path):
    released = Path(__file__).parents[1] / "serving/format-1"
    study = Study.open(shutil.copytree(released / "study", tmp_path / "study"))
    fingerprint = study.read_records()[0].data.fingerprint
    old = study.load_dataset(fingerprint)
    assert (old.events, len(merge_parts(old, True).train)) == (None, old.stats.interactions)
    source = "dataset=file", f"dataset.path={released}/orders.csv", "dataset.split=cutoff"
    assert prepare_cells(study.path, *source, "model=svd")[0].data.fingerprint == fingerprint
    events = study.load_dataset(fingerprint).events
    assert events.to_pairs().keys.tolist() == old.train.keys.tolist()
    assert isinstance(events.times.base, np.memmap)
    assert json.loads((study.path / "study.json").read_text()) == {"format": 2}


def test_a_stored_cell_has_later_settings_at_their_neutral_values():
    (old,) = Study.open(Path(__file__).parent / "format-1").read_records()
    noisy = old.model_copy(update={"config": old.config.replace_values("noise", ratio=0.1, kind="uniform")})
    assert find_distinguishing_settings([old.settings, noisy.settings]) == [{"noise.ratio": 0}, {"noise.ratio": 0.1}]


def test_the_settings_of_each_loss_are_columns_of_the_results(tmp_path):
    cells = prepare_cells(tmp_path, *TINY, "loss=default,drop,softmax")
    keys = find_differing_keys(cell.create_record().settings for cell in cells)
    assert keys == ["loss.get_low", "loss.negatives", "loss.save_ratio", "loss.temperature"]

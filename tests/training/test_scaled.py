"""`protocol=scaled`."""

import pytest
import torch

from embscale.data.sampling import draw_triples
from embscale.study.labels import build_labels
from tests.support import (
    MODELS,
    TINY,
    get_deterministic_fields,
    make_learner,
    make_random_dataset,
    prepare_cells,
    train_in_process,
)

UNSCALED = ("output_gmf", "output_mlp", "output_bias", "bias1", "hidden2", "bias2")


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("few_rows", [False, True])
def test_steps_and_initial_weights_follow_the_rule(name, few_rows):
    """Adam's first step moves a weight by its learning rate."""
    data, sizes, moves = make_random_dataset(0), [], []
    for dim in (400, 1600):
        model = make_learner(name, data, dim=dim, base_dim=400, tile=256, few_rows=few_rows)
        before = model.state_dict()
        model.begin_epoch(0)
        model.step(draw_triples(data, 1, 0))
        sizes.append({key: value.square().mean().sqrt().item() for key, value in before.items()})
        moves.append({key: (value - before[key]).abs().max().item() for key, value in model.state_dict().items()})
    factors = {key: 1 if key in UNSCALED else 0.5 for key in sizes[0]}
    rate = 0.01 * model.model.lr_multiplier
    assert moves[0] == pytest.approx(dict.fromkeys(factors, rate), rel=0.01)
    assert moves[1] == pytest.approx({key: rate * factor for key, factor in factors.items()}, rel=0.02)
    assert sizes[1] == pytest.approx({key: sizes[0][key] * factor for key, factor in factors.items()}, rel=0.06)


def test_init_scale_multiplies_the_tables_alone():
    plain, tripled = (make_learner("neumf", make_random_dataset(0), init_scale=scale).state_dict() for scale in (1, 3))
    torch.testing.assert_close(tripled, plain | {key: 3 * plain[key] for key in ("gmf", "mlp")})


def test_at_the_base_width_nothing_is_scaled(tmp_path):
    sweep = *TINY, "logger=none", "model=neumf", "model.dim=8", "trainer.max_epochs=2", "protocol.base_dim=null,8"
    plain, based = train_in_process(tmp_path, *sweep)
    assert get_deterministic_fields(plain) == get_deterministic_fields(based)


def test_only_widths_above_the_base_are_scaled(tmp_path):
    sweep = *TINY, "logger=none", "model.dim=4,16", "trainer.max_epochs=2"
    plain, scaled = (
        train_in_process(tmp_path, *sweep, *more) for more in ([], ["protocol.base_dim=8", "protocol.wide_only=true"])
    )
    assert [
        get_deterministic_fields(one) == get_deterministic_fields(other)
        for one, other in zip(plain, scaled, strict=True)
    ] == [True, False]


def test_patience_is_longer_only_on_the_plateau(tmp_path):
    data = "dataset.tastes.users=200", "dataset.tastes.items=100", "dataset.tastes.per_user=25", "dataset.tastes.rank=3"
    sweep = *data, "logger=none", "model.dim=8", "protocol.patience=2", "protocol.plateau_patience=9"
    stuck, free = train_in_process(tmp_path, *sweep, "protocol.lr=1e-12,0.1")
    assert [record.epochs - record.best_epoch for record in (stuck, free)] == [9, 2]


def test_small_data_gets_smaller_batches(tmp_path):
    sweep = *TINY[:3], "logger=none", "protocol=scaled", "trainer.max_epochs=2"
    (fitted,) = train_in_process(tmp_path / "a", *sweep)
    (given,) = train_in_process(tmp_path / "b", *sweep, f"protocol.batch_size={fitted.data.train // 16}")
    (large,) = train_in_process(tmp_path / "c", *sweep, "protocol.batch_size=2048")
    assert fitted.id == given.id != large.id
    assert get_deterministic_fields(fitted) == get_deterministic_fields(given) != get_deterministic_fields(large)
    assert len(prepare_cells(tmp_path, "protocol=scaled", "protocol.batch_size=null,2048")) == 1


def test_a_protocol_is_one_setting_whatever_the_width(tmp_path):
    cells = prepare_cells(tmp_path, *TINY[:3], "protocol=paper,scaled", "model.dim=2,512")
    assert len({cell.curve for cell in cells}) == 2
    assert {
        label.split(maxsplit=4)[4] for label in build_labels([cell.create_record() for cell in cells]).values()
    } == {
        "protocol=paper",
        "protocol=scaled",
    }

from hypothesis import given
from hypothesis import strategies as st

from totalvi.module import RECIPES
from totalvi.train import create_schedule

UNSET_ARGUMENTS = dict.fromkeys(
    [
        "max_epochs",
        "lr",
        "batch_size",
        "early_stopping",
        "reduce_lr_on_plateau",
        "check_val_every_n_epoch",
        "n_steps_kl_warmup",
        "n_epochs_kl_warmup",
    ]
)


@given(
    st.integers(1, 10**7),
    st.booleans(),
    st.none() | st.integers(1, 500),
    st.none() | st.integers(0, 10**7),
)
def test_schedule_ends_with_kl_weight_one(n_cells, is_paper_recipe, max_epochs, warmup_steps):
    schedule = create_schedule(
        n_cells,
        n_cells,
        defaults=RECIPES["paper" if is_paper_recipe else "fast"].schedule,
        **UNSET_ARGUMENTS | {"max_epochs": max_epochs, "n_steps_kl_warmup": warmup_steps},
    )
    assert schedule.get_kl_weight(int(0.9 * schedule.n_steps)) == 1
    assert 0 < schedule.get_lr_multiplier(0) <= 1
    assert 0 < schedule.get_lr_multiplier(schedule.n_steps - 1) <= 1


def test_step_count_grows_sublinearly_with_cell_count():
    small, medium, large = (
        create_schedule(n_cells, n_cells, defaults=RECIPES["fast"].schedule, **UNSET_ARGUMENTS)
        for n_cells in (300, 10**5, 10**6)
    )
    assert 200 <= small.n_steps < medium.n_steps < large.n_steps <= 4 * medium.n_steps
    assert large.n_epochs >= 2


def test_paper_schedule_matches_published_settings():
    schedule = create_schedule(10_000, 9_000, defaults=RECIPES["paper"].schedule, **UNSET_ARGUMENTS)
    assert (schedule.n_epochs, schedule.warmup_steps, schedule.learning_rate) == (500, 7_500, 4e-3)
    assert schedule.get_kl_weight(3_749) == 0.5

    def get_plateau_state(best_epoch, last_epoch):
        return schedule.update_plateau_state(
            [(epoch, -min(epoch, best_epoch)) for epoch in range(last_epoch + 1)]
        )

    assert [get_plateau_state(300, last_epoch) for last_epoch in (329, 330, 344, 345)] == [
        (1, False),
        (0.6, False),
        (0.6, False),
        (0.6, True),
    ]
    assert not get_plateau_state(10, 100)[1], "training must not stop during the warm-up"

"""Each rule on a case small enough to follow on paper."""

import math

import numpy as np
import pytest
from pytest import approx  # noqa: PT013
from scipy.optimize import minimize


def column(*values):
    return [[value] for value in values]


def test_clipping_scales_down_to_the_median_norm_and_weights_by_examples(decide):
    # Norms 1, 5 and 50, so the last becomes (-3, 4).
    decision = decide("clip", [[1, 0], [3, 4], [-30, 40]], examples=[2, 1, 1])
    assert decision.change == approx([(2 + 3 - 3) / 4, (4 + 4) / 4])
    assert not decision.rejected


def test_clipping_to_a_set_bound_never_lengthens(decide):
    decision = decide("clip", [[1, 0], [3, 4], [-30, 40]], norm=2.5, noise=0.5)
    assert decision.change == approx([(1 + 1.5 - 1.5) / 3, (2 + 2) / 3])
    assert decide("clip", [[0, 0], [0, 4]], norm=1).change.tolist() == [0, 0.5]


@pytest.mark.parametrize(
    ("name", "settings", "deviation"),
    [
        ("clip_noise", {}, 0.005 * 200),
        ("clip_noise", {"norm": 5}, 0.025),
        ("clip_noise", {"noise": 0.1}, 0.1 * 200),
        ("flame", {}, 0.001 * 200),
        ("flame", {"noise": 0.1}, 0.1 * 200),
    ],
)
def test_noise_is_a_share_of_the_bound(decide, name, settings, deviation):
    rows = np.outer([0.5, 1, 9], np.ones(40_000))  # the median norm is 200
    noised = decide(name, rows, **settings).change
    noise = noised - decide(name, rows, **settings | {"noise": 0}).change
    assert noise.std() == approx(deviation, rel=0.02)
    assert abs(noise.mean()) < 0.02 * deviation
    assert np.array_equal(noised, decide(name, rows, **settings).change)
    assert not np.array_equal(noised, decide(name, rows, seed=1, **settings).change)


def test_the_median_is_taken_for_each_parameter(decide):
    rows = [[1, 9], [2, -50], [100, 7]]
    assert decide("median", rows).change.tolist() == [2, 7]
    assert decide("median", [*rows, [4, 8]]).change.tolist() == [3, 7.5]


def test_the_trimmed_mean_drops_f_values_from_each_end(decide):
    rows = [[1, 9], [2, -50], [100, 7], [6, 8], [4, 0]]
    assert decide("trimmed_mean", rows).change.tolist() == [4, 5]
    assert decide("trimmed_mean", rows, attackers=2).change.tolist() == [4, 7]
    assert decide("trimmed_mean", rows, attackers=0).change == approx([22.6, -5.2])


def test_the_trimmed_mean_drops_f_even_where_f_over_n_rounds_down(decide):
    assert int(1 / 49 * 49) == 0
    assert decide("trimmed_mean", column(*[1] * 48, 1000)).change.tolist() == [1]


def test_krum_and_multi_krum_rank_by_the_nearest_neighbours(decide):
    # Two neighbours each: the scores are 1 + 9, 1 + 4, 4 + 9, 16 + 36 and 169 + 289.
    rows = column(0, 1, 3, 7, 20)
    for name, settings, change, rejected in [
        ("krum", {}, 1, [0, 2, 3, 4]),
        ("multi_krum", {"select": 2}, 0.5, [2, 3, 4]),
        ("multi_krum", {}, 2.75, [4]),
    ]:
        decision = decide(name, rows, examples=[9, 1, 1, 1, 1], **settings)
        assert (decision.change.tolist(), decision.rejected) == ([change], rejected)


def test_krum_ranks_updates_that_are_close_for_their_length(decide):
    assert decide("krum", 100_000 + np.float32(column(20, 7, 3, 1, 0))).change == [100_001]


def test_one_claimed_count_cannot_take_over_multi_krum(decide):
    decision = decide("multi_krum", column(0, 1, 3, 7, 20), examples=[1, 1, 1, 10**9, 1])
    assert decision.change == [2.75]


def test_bulyan_scores_again_after_each_choice(decide):
    # With 4, 3, 2, 1 and 1 neighbours Krum takes 3 (score 110), 7 (110), 1 (122), 12 (64), and
    # 0 (400, the first of a tie). Their median is 3, and the three nearest to it are 0, 1 and 3.
    decision = decide("bulyan", column(0, 1, 3, 7, 12, 20, 100))
    assert (decision.change, decision.rejected) == (approx([4 / 3]), [5, 6])
    # Scored once, 0 and 8 would be left out. Krum run five times takes 17, 14, 19, 8 and 11.
    assert decide("bulyan", column(0, 8, 11, 14, 17, 19, 21)).change == approx([(11 + 14 + 17) / 3])


@pytest.mark.parametrize(
    ("rows", "examples", "expected"),
    [
        # Fermat's point, from which each side is seen at 120 degrees.
        ([[-1, 0], [1, 0], [0, 5]], [1, 1, 1], [0, 1 / math.sqrt(3)]),
        # A convex quadrilateral's diagonals cross there.
        ([[0, 0], [4, 4], [0, 2], [2, 0]], [1, 1, 1, 1], [1, 1]),
        # Half of the weight is enough to hold it.
        ([[-1, 0], [1, 0], [0, 5]], [1, 1, 3], [0, 5]),
        # A far update pulls no harder than a near one.
        ([[-1, 0], [1, 0], [0, 1e30]], [1, 1, 1], [0, 1 / math.sqrt(3)]),
    ],
)
def test_the_geometric_median_is_where_geometry_puts_it(decide, rows, examples, expected):
    decision = decide("geometric_median", rows, examples=examples)
    assert decision.change == approx(expected, abs=1e-4)


def test_the_geometric_median_is_what_a_general_minimizer_finds(decide):
    rng = np.random.default_rng(0)
    rows, examples = rng.normal(1, 1, (9, 6)).astype(np.float32), rng.integers(1, 4, 9)
    found = minimize(lambda z: examples @ np.linalg.norm(rows - z, axis=1), np.zeros(6)).x
    for scale in (1, 1e-12, 1e12):
        change = decide("geometric_median", scale * rows, examples=examples).change
        assert change / scale == approx(found, abs=1e-4)


def test_foolsgold_silences_twins_and_pardons_whoever_resembles_them(decide):
    # The third has cosine 0.8 with the twins, pardoned to 0.8 * 0.8 / 1. The fourth has none.
    rows = [[1, 0, 0], [2, 0, 0], [4, 3, 0], [0, 0, 1]]
    assert decide("foolsgold", rows).rejected == [0, 1, 2]  # ln(0.36 / 0.64) + 0.5 < 0
    rows[2] = [3, 4, 0]  # 0.6, pardoned to 0.36
    weight = 0.5 * (math.log(0.64 / 0.36) + 0.5)
    decision = decide("foolsgold", rows, confidence=0.5)
    assert decision.change == approx([3 * weight / 4, 4 * weight / 4, 1 / 4])
    assert decision.rejected == [0, 1]


def test_foolsgold_remembers_each_client_by_its_number(decide):
    memory = {}
    decide("foolsgold", [[9, 0, 0], [0, 0, 9], [9, 0, 0]], clients=[2, 5, 7], memory=memory)
    apart = [[0, 0, 1], [0, 1, 0], [0, -1, 0]]
    assert decide("foolsgold", apart).rejected == []
    assert decide("foolsgold", apart, clients=[0, 2, 7], memory=memory).rejected == [1, 2]
    assert memory["history.2"].tolist() == [9, 1, 0]
    assert memory["history.5"].tolist() == [0, 0, 9]


def test_fltrust_rescales_and_weights_by_the_cosine_with_the_servers_update(decide):
    # Trust 1, 0.6, 0 and 0. At the server's length the first two are (2, 0) and (1.2, 1.6).
    decision = decide("fltrust", [[10, 0], [0.3, 0.4], [0, 1], [-5, 1]], server=[2, 0])
    assert decision.change == approx([(2 + 0.6 * 1.2) / 1.6, 0.6 * 1.6 / 1.6])
    assert decision.rejected == [2, 3]


@pytest.mark.parametrize("server", [[-1, -1], [0, 0]])
def test_fltrust_leaves_the_model_alone_when_it_trusts_nobody(decide, server):
    decision = decide("fltrust", [[1, 0], [0, 1]], server=server)
    assert (decision.change.tolist(), decision.rejected) == ([0, 0], [0, 1])


def test_flame_keeps_the_majority_and_clips_to_the_median_of_all(decide):
    # At 0, 37, 53, 127 and 180 degrees. The norms are 1, 5, 20, 10 and 30, so the bound is 10.
    decision = decide("flame", [[1, 0], [4, 3], [12, 16], [-6, 8], [-30, 0]], noise=0)
    assert decision.change == approx([(1 + 4 + 6) / 3, (3 + 8) / 3])
    assert decision.rejected == [3, 4]


def test_flame_takes_angles_between_models(decide):
    rows = [[0, 1], [0, -1], [0, 50]]
    assert decide("flame", rows).rejected == [1]
    assert decide("flame", rows, weights=np.float32([100, 0])).rejected == [2]


def test_rlr_reverses_a_parameter_whose_sign_wins_by_too_few_votes(decide):
    rows = [[1, 2, -1, 0], [1, 2, -1, 0], [1, -6, 1, 0], [5, 2, 9, 4]]  # votes: 4, 2, 0 and 1
    assert decide("rlr", rows).change == approx([2, 0, -2, -1])
    decision = decide("rlr", rows, threshold=3, examples=[5, 1, 1, 1])
    assert decision.change == approx([12 / 8, -8 / 8, -4 / 8, -4 / 8])
    assert not decision.rejected


def test_alignins_leaves_out_an_unusual_direction_and_clips_to_the_others_median(decide):
    # The cosines with the weights are 0, 0, 0 and 0.6. Each update's largest value is positive.
    rows = [[0, 1], [0, 2], [0, 9], [30, 40]]
    decision = decide("alignins", rows, weights=np.float32([7, 0]), examples=[2, 1, 1, 1])
    assert (decision.change, decision.rejected) == (approx([0, (2 + 2 + 2) / 4]), [3])
    # It is 0.6 from the median, and the deviation is 0.26.
    assert decide("alignins", rows, weights=np.float32([7, 0]), radius=2.3).rejected == [3]
    assert decide("alignins", rows, weights=np.float32([7, 0]), radius=2.4).rejected == []


@pytest.mark.parametrize(
    ("lengths", "clipped"), [([1, 100], [1, 1]), ([100, 1, 2, 100], [2, 1, 2, 2])]
)
def test_alignins_clips_an_even_number_to_the_lower_middle_norm(decide, lengths, clipped):
    rows = [*([0, each] for each in lengths), [30, 40]]
    decision = decide("alignins", rows, weights=np.float32([7, 0]))
    assert (decision.change, decision.rejected) == (approx([0, np.mean(clipped)]), [len(lengths)])


def test_alignins_judges_only_the_signs_of_an_updates_largest_values(decide):
    rows = np.tile([9.0, 8, 7, 1, 1, 1, 1, 1, 1, 1], (5, 1))
    rows[1, 3:], rows[4, 0] = -1, -9
    assert decide("alignins", rows).rejected == [4]


def test_alignins_changes_nothing_if_it_trusts_nobody(decide):
    decision = decide(
        "alignins", [[1, 0], [1, 0], [0, 1], [0, 1]], weights=np.float32([1, 0]), radius=0.9
    )
    assert (decision.change.tolist(), decision.rejected) == ([0, 0], [0, 1, 2, 3])

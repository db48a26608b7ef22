import numpy as np
import pytest
from scipy.spatial import KDTree

from totalvi._utils.neighbors import find_nearest_neighbors


@pytest.fixture(autouse=True)
def _force_approximate_search(monkeypatch):
    for name, value in {
        "_MAX_EXACT_SEARCH_SIZE": 1_000,
        "_PARTITION_SIZE": 60,
        "_SAMPLES_PER_CENTROID": 20,
        "_CANDIDATES_PER_CHUNK": 100_000,
    }.items():
        monkeypatch.setattr(f"totalvi._utils.neighbors.{name}", value)


def test_approximate_search_has_high_recall_including_rare_cluster():
    rng = np.random.default_rng(0)
    centers = 6 * rng.normal(size=(7, 8))
    points = centers.repeat([1_000] * 6 + [12], axis=0) + rng.normal(size=(6_012, 8))
    queries = points[::-3] + 0.01
    distances, rows = find_nearest_neighbors(points, queries, 10)
    expected_distances, expected_rows = KDTree(points).query(queries, 10)
    np.testing.assert_allclose(distances, np.linalg.norm(points[rows] - queries[:, None], axis=2))
    assert (np.diff(distances) >= 0).all()
    assert (distances <= 1.2 * expected_distances).all()
    assert (rows == expected_rows).mean() > 0.98
    np.testing.assert_array_equal(rows[:4], expected_rows[:4])


def test_approximate_search_is_independent_of_point_order():
    points = np.random.default_rng(0).normal(size=(3_000, 20))
    expected, actual = (
        find_nearest_neighbors(ordered_points, points, 5)[0]
        for ordered_points in (points, points[::-1])
    )
    np.testing.assert_allclose(expected, actual, atol=1e-6)


def test_approximate_search_returns_distinct_rows_for_duplicate_points():
    points = np.eye(3).repeat([2_500, 3, 2], axis=0)
    distances, rows = find_nearest_neighbors(points, points[::-1], 15)
    np.testing.assert_allclose(distances, KDTree(points).query(points[::-1], 15)[0], atol=1e-6)
    assert all(len(set(row)) == 15 for row in rows)

"""Two trainers share the workers' one kvstore, or Horovod."""

import numpy as np
import pytest
from test_workers import ENGINE, results

pytestmark = pytest.mark.xdist_group("workers")


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    scenarios = "two_clipped", "two_failing", "two_resumed"
    return results(tmp_path_factory.mktemp("team"), ENGINE, 2, *scenarios)


def test_workers_match_one_on_the_whole_batch(team, tmp_path):
    (single,) = results(tmp_path, "none", 1, "two_clipped")
    first, second = (worker["two_clipped"]["weights"] for worker in team)
    assert first == second
    for name, values in single["two_clipped"]["weights"].items():
        np.testing.assert_allclose(first[name], values, atol=1e-5)


def test_a_worker_that_raises_ends_the_other(team):
    first, second = (worker["two_failing"] for worker in team)
    assert "Worker 1 failed" in first[0]
    assert second[0].startswith("ZeroDivisionError")
    assert first[1] == second[1]  # the weights after the next run


def test_a_resume_is_exact_with_each_workers_own_objects(team):
    for rank, worker in enumerate(team):
        whole, resumed = worker["two_resumed"]
        assert resumed == whole
        assert resumed["count"] == 12 * (rank + 1)

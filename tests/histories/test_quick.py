"""A few dozen of the histories, for `make test`."""

import pytest

from tests.histories.history import play


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("histories")


@pytest.mark.parametrize("seed", range(36))
def test_a_history_breaks_no_rule(seed, folder):
    story = play(seed, folder)
    assert not story.breaches, f"{story}\nReplay it with: python -m tests.histories --replay {seed}"

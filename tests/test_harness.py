"""The harness does not let a test go missing."""

import pytest

import harness


@pytest.mark.parametrize(
    ("ci", "has_data", "outcome"),
    [("true", True, pytest.fail), ("true", False, pytest.skip), ("", True, pytest.skip)],
    ids=["in CI", "in a CI without data", "outside CI"],
)
def test_a_missing_data_set(ci, has_data, outcome, tmp_path, monkeypatch):
    monkeypatch.setenv("CI", ci)
    monkeypatch.delenv("SAMESTEP_TEST_DATA", raising=False)
    monkeypatch.setattr(harness, "DATA", tmp_path if has_data else tmp_path / "absent")
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception), match="'photos'") as raised:
        harness.real_data("photos")
    assert raised.type is outcome.Exception

import gc

import pytest

from samestep.launch.importing import collecting_rarely


@pytest.fixture(autouse=True)
def thresholds():
    earlier = gc.get_threshold()
    yield earlier
    gc.set_threshold(*earlier)


def test_the_collector_is_as_before_after_a_failed_import(thresholds):
    with pytest.raises(ImportError), collecting_rarely():
        assert gc.get_threshold()[0] > thresholds[0]
        raise ImportError
    assert gc.get_threshold() == thresholds


def test_a_module_keeps_the_threshold_that_it_sets():
    with collecting_rarely():
        gc.set_threshold(123)
    assert gc.get_threshold()[0] == 123

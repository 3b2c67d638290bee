import sys


def test_nothing_heavy_is_loaded():
    assert not {"torch", "numpy", "psutil"} & set(sys.modules)

from tests.accuracy.conftest import b, trial

__all__ = ["b", "trial"]

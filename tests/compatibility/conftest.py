from tests.support.history import loaderbench, without_torch  # noqa: F401

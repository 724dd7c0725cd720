from tests.support.history import loaderbench  # noqa: F401

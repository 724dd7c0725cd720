from tests.support.clock import fake_workers  # noqa: F401

from tests.support.fake_driver import fake_driver  # noqa: F401

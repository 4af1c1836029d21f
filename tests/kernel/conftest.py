from tests.support.fake_driver import fake_driver  # noqa: F401
from tests.support.fake_torch import cuda  # noqa: F401

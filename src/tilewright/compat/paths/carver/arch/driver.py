from tilewright.cuda import driver
from tilewright.runtime import targets

_SMS_WITHOUT_A_GPU = 4
"""Enough for a persistent program to share out its work, and few enough to interpret quickly."""


def get_num_sms(device_id: int | None = None) -> int:
    """The GPU's number of multiprocessors."""
    if not driver.available():
        return _SMS_WITHOUT_A_GPU
    return (targets.current_device() if device_id is None else driver.Device(device_id)).sm_count

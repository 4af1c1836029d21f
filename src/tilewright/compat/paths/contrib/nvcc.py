from tilewright.cuda.architecture import architecture
from tilewright.runtime import targets


def get_target_compute_version(target: object = None) -> str:
    """Such as "9.0": that of `target`, else the GPU's, else that of the default architecture."""
    return "{}.{}".format(*targets.choose(target, None).features.capability)


def parse_compute_version(compute_version: str) -> tuple[int, int]:
    return architecture(compute_version).capability

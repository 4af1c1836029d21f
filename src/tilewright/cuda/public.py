"""The public names of tilewright.cuda."""

from tilewright.cuda.architecture import Architecture
from tilewright.cuda.architecture import architecture as parse_architecture
from tilewright.cuda.binary import Binary, CompileError, Compiler, Resources
from tilewright.cuda.compiler import find_compiler
from tilewright.cuda.configuration import Configuration, configure
from tilewright.cuda.database import extend
from tilewright.cuda.queries import (
    archive_url,
    capabilities,
    capability,
    default_capabilities,
    driver_floor,
    host_system,
    hosts_of,
    redistributable_system,
    release,
    releases,
    supported_capabilities,
    supports_host_compiler,
)
from tilewright.cuda.records import Capability, ConfigurationError, Release
from tilewright.cuda.targets import (
    Target,
    best_target,
    cmake_architectures,
    nvcc_flags,
    parse_architectures,
    runs_on,
    torch_arch_list,
)

__all__ = [
    "Architecture",
    "Binary",
    "Capability",
    "CompileError",
    "Compiler",
    "Configuration",
    "ConfigurationError",
    "Release",
    "Resources",
    "Target",
    "archive_url",
    "best_target",
    "capabilities",
    "capability",
    "cmake_architectures",
    "configure",
    "default_capabilities",
    "driver_floor",
    "extend",
    "find_compiler",
    "host_system",
    "hosts_of",
    "nvcc_flags",
    "parse_architecture",
    "parse_architectures",
    "redistributable_system",
    "release",
    "releases",
    "runs_on",
    "supported_capabilities",
    "supports_host_compiler",
    "torch_arch_list",
]

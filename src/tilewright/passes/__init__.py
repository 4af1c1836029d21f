"""IR to IR, one file a pass. `pipeline` lists them in order."""

from tilewright.passes.pipeline import lowerings as lowerings
from tilewright.passes.pipeline import prepare as prepare

"""Where a tile's elements live: in which thread and register, or at which byte of shared memory."""

from tilewright.layout.digits import Digit as Digit
from tilewright.layout.digits import Layout as Layout
from tilewright.layout.shared import SharedLayout as SharedLayout

"""Where a tile's elements live: in which thread and register, or at which byte of shared memory."""

from tilewright.layout.digits import Digit as Digit
from tilewright.layout.digits import Layout as Layout
from tilewright.layout.hints import make_full_bank_swizzled_layout as make_full_bank_swizzled_layout
from tilewright.layout.hints import make_half_bank_swizzled_layout as make_half_bank_swizzled_layout
from tilewright.layout.hints import make_linear_layout as make_linear_layout
from tilewright.layout.hints import make_quarter_bank_swizzled_layout as make_quarter_bank_swizzled_layout
from tilewright.layout.hints import make_swizzled_layout as make_swizzled_layout
from tilewright.layout.hints import make_wgmma_swizzled_layout as make_wgmma_swizzled_layout
from tilewright.layout.shared import SharedLayout as SharedLayout

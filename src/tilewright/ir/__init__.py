"""The one intermediate representation, from the traced program down to machine instructions."""

# `expr` and `arithmetic` need each other, and load in this order.
from tilewright.ir import expr as expr

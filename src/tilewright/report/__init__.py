"""Shows what the compiler made of a kernel: as text, as one HTML page, and in a notebook. None needs a GPU."""

from tilewright.report.inspection import inspect
from tilewright.report.page import as_page, framed
from tilewright.report.text import as_text

__all__ = ["as_page", "as_text", "framed", "inspect"]

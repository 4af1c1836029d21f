"""A base whose subclasses are frozen dataclasses, compared by identity.

Each becomes one when it is first made. Most programs need few kinds of statement, and making all the dataclasses at
import would be a good part of a warm start.
"""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_: Any) -> Any:
        return lambda kind: kind


R = TypeVar("R", bound="Record")

_ready: set[type] = {object}
_lock = threading.Lock()


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
class Record:
    def __new__(cls: type[R], *args: Any, **kwargs: Any) -> R:
        if cls not in _ready:
            with _lock:
                for kind in (kind for kind in reversed(cls.__mro__) if kind not in _ready):
                    _ready.add(dataclass(frozen=True, eq=False, repr=False)(kind))
        return object.__new__(cls)

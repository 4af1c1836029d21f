"""What the attention programs share: the tensors' shapes, and which keys a query sees."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import tilewright.language as T

from .grid import Grid

LOG2_E = math.log2(math.e)


def pitched(shape: Sequence[int], pitch: int) -> tuple[int, ...]:
    """The strides of a "bshd" tensor whose rows start `pitch` elements apart."""
    return shape[1] * pitch, pitch, shape[3], 1


@dataclass(frozen=True)
class AttentionProblem:
    """Sizes and options of one attention. `batch`, `seq_q` and `seq_k` may be None, to be read at each call."""

    batch: int | None
    heads: int
    kv_heads: int
    seq_q: int | None
    seq_k: int | None
    dim: int
    dtype: str = "bfloat16"
    layout: str = "bhsd"
    """The order of a tensor's dimensions: "bhsd" or "bshd"."""
    causal: bool = False
    """A query sees no key after its own place. The last query's place is that of the last key."""
    window: int | None = None
    """A query sees no key this many places or more before its own."""
    scale: float | None = None
    softcap: float | None = None
    longest: int | None = None
    """If given, `batch` sequences of up to this length lie end to end, in tensors whose batch extent is 1."""
    flat_grid: bool = False
    """Needed if there are more heads or sequences than a grid has blocks along y or z."""
    pitches: tuple[int, int, int] | None = None
    """In "bshd", how far apart the rows of q, of k and of v start, where they are slices of wider tensors."""

    def symbolic(self):
        names = [name for name in ("batch", "seq_q", "seq_k") if getattr(self, name) is None]
        return replace(self, **{name: T.dynamic(name) for name in names})

    @property
    def packed(self):
        return self.longest is not None

    @property
    def longest_q(self):
        return self.longest if self.packed else self.seq_q

    @property
    def longest_k(self):
        return self.longest if self.packed else self.seq_k

    @property
    def group(self):
        return self.heads // self.kv_heads

    @property
    def score_scale(self):
        return self.scale or self.dim**-0.5

    @property
    def q_shape(self):
        return self.ordered(self.seq_q, self.heads)

    @property
    def kv_shape(self):
        return self.ordered(self.seq_k, self.kv_heads)

    @property
    def row_shape(self):
        """The shape of a tensor with one number for each query."""
        return (self.q_shape[0], self.heads, self.seq_q)

    def input_types(self):
        """The annotations of q, k and v."""
        shapes = self.q_shape, self.kv_shape, self.kv_shape
        if self.pitches is None:
            return [T.Tensor(shape, self.dtype) for shape in shapes]
        return [T.StridedTensor(s, pitched(s, pitch), self.dtype) for s, pitch in zip(shapes, self.pitches)]

    def ordered(self, seq, heads):
        batch = 1 if self.packed else self.batch
        return (batch, seq, heads, self.dim) if self.layout == "bshd" else (batch, heads, seq, self.dim)

    def grid(self, *sides):
        return Grid(*sides, flat=self.flat_grid)

    def at(self, entry, head, row, column):
        """The index of an element, or with slices of a tile."""
        return (entry, row, head, column) if self.layout == "bshd" else (entry, head, row, column)

    def rows(self, tensor, entry, head, first, count):
        return tensor[self.at(entry, head, slice(first, first + count), slice(0, self.dim))]

    def by_sequence(self, *tensors):
        """The tensors, with an entry for each sequence. Entry `i` of a packed tensor is its rows from `i` on.

        A weight of zero would not hide another sequence's NaN, so none may be loaded. Hence a packed sequence's last
        tile ends where the sequence does. Its first tile starts at a negative row, where loads give zeros and stores
        are dropped.
        """

        def view(tensor):
            axis = 1 if self.layout == "bshd" and len(tensor.shape) == 4 else 2
            shape = (tensor.shape[axis], *tensor.shape[1:])
            return T.Tensor(shape, tensor.dtype, data=tensor.data, strides=(tensor.strides[axis], *tensor.strides[1:]))

        return tuple(map(view, tensors)) if self.packed else tensors

    def span(self, starts, batch, seq):
        """A sequence's entry in `by_sequence`, and its length. Wrong starts do not lead out of the tensor."""
        if not self.packed:
            return batch, seq
        first = T.max(starts[batch], 0)
        return first, T.max(T.min(starts[batch + 1], seq), first) - first

    def padding(self, length, block):
        """By how many rows a sequence's first tile starts before it."""
        return -length % block if self.packed else 0

    def needs_mask(self, block_n: int) -> bool:
        whole_tiles = isinstance(self.seq_k, int) and self.seq_k % block_n == 0 and not self.packed
        return self.causal or self.window is not None or not whole_tiles

    def sees(self, place, key, length):
        """Whether the query at `place` sees `key`, of `length` keys."""
        if not self.causal:
            return key >= 0 if self.packed else key < length
        seen = T.And(key >= 0, key <= place) if self.packed else key <= place
        return seen if self.window is None else T.And(seen, key > place - self.window)

    def key_tiles(self, place, block_m, length, block_n):
        """The range of key tiles that `block_m` queries from `place` on can see."""
        padding = self.padding(length, block_n)
        first = 0 if self.window is None else T.max(place - self.window + 1 + padding, 0) // block_n
        return first, T.ceildiv((T.min(place + block_m, length) if self.causal else length) + padding, block_n)

    def query_tiles(self, key, block_n, shift, length, block_m):
        """The range of query tiles that can see `block_n` keys from `key` on. Query 0 has the place `shift`."""
        padding = self.padding(length, block_m)
        first = T.max(key - shift + padding, 0) // block_m if self.causal else 0
        end = length if self.window is None else T.min(key + block_n - 1 + self.window - shift, length)
        return first, T.ceildiv(end + padding, block_m)

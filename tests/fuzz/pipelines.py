"""Pipelined loops of products, whose tiles are gathered, converted and masked, in many wordings.

These reach the normal form of loads, the producers, lagging and predicated iterations, and split K. All values are
small integers, and a loop has too few trips for a sum to be rounded.
"""

from contextlib import ExitStack
from dataclasses import dataclass

from tests.fuzz.draft import Draft
from tests.fuzz.script import Script
from tests.fuzz.tensors import declare

MOST_TRIPS = 6
_CONFIGS = {"tl.enable_fast_math": 15, "tl.disable_warp_specialized": 4}


def write(rng, multiprocessors):
    d = Draft(rng, 128, ())
    d.tidy, d.threads = True, d.weighted({128: 6, 256: 3, 384: 1})
    blocks = d.pick(1, 2, 2, multiprocessors + 1, 384 // d.threads * multiprocessors + 1)
    parts = d.pick(2, 3, 4, 5) if blocks <= 2 and d.chance(50) else 0
    with d.under(f"with T.Kernel({blocks}, threads={d.threads}) as bx:"):
        _Kernel(d, blocks, bool(parts)).write()
    configs = tuple(key for key, share in _CONFIGS.items() if d.chance(share))
    return Script(tuple(d.params), tuple(d.lines), configs, parts=parts)


@dataclass
class _Source:
    """What a tile is to hold: `value(i, j)` where `mask(i, j)` holds, and zero elsewhere."""

    value: object
    mask: object = None
    box: object = None
    """If it is a plain box of a tensor: the text of some rows and columns of it."""


class _Kernel:
    def __init__(self, d, blocks, to_split):
        self.d, self.blocks, self.rows = d, blocks, d.threads // 2
        self.dtype, self.keys, self.dim = d.pick("float16", "bfloat16"), d.pick(32, 32, 16, 64), d.pick(32, 32, 16, 64)
        self.before, self.body, self.after = [], [], []
        self.lines = self.before
        self.step, self.is_testing, self.to_split = "0", False, to_split

    def unless_split(self):
        """Whether to allow something that keeps a loop whole. A few that are meant to be split get it too."""
        return not self.to_split or self.d.chance(10)

    def emit(self, *lines):
        self.lines += lines

    def allocate(self, shape, dtype, scope="shared"):
        name = self.d.name(scope[0])
        self.d.emit(f'{name} = T.alloc_{scope}({shape}, "{dtype}")')
        return name

    def table(self, length):
        return declare(self.d, "table", [length], self.d.pick("int32", "int32", "int8"))

    def vector(self, length, dtype):
        """Gives the text of each element. They may be staged: once, for each trip, or too late for the first."""
        d, tensor = self.d, declare(self.d, "table", [MOST_TRIPS * length], dtype)
        ways = {"direct": 4, "once": 2, "each": 2, "late": int(self.unless_split())}
        how = d.weighted(ways if self.lines is self.body else {"once": 1})
        start = f"{self.step} * {length}" if how != "once" and d.chance(70) else "0"
        if how == "direct":
            return lambda i: f"{tensor}[{start} + {i}]"
        tile = self.allocate((length,), dtype, d.pick("shared", "shared", "shared", "fragment"))
        copy = f"T.copy({tensor}[{start} : {start} + {length}], {tile})"
        {"once": self.before, "each": self.lines, "late": self.after}[how].append(copy)
        if how == "late":
            self.before += ["seen = T.alloc_var('int32')"] * ("seen = 1" not in self.after)
            self.after += ["seen = 1"] * ("seen = 1" not in self.after)
            return lambda i: f'T.if_then_else(seen > 0, {tile}[{i}], T.cast(1, "{dtype}"))'
        if d.chance(8):
            self.after += [f"for i in T.Parallel({length}):", f"    {tile}[i] = -{tile}[i]"]
        return lambda i: f"{tile}[{i}]"

    def uniform(self):
        """A number from -3 to 3 that all threads agree on, and that may change from trip to trip."""
        d = self.d
        may_carry = self.lines is self.body and self.unless_split()
        how = d.weighted({"step": 2, "table": 4, "staged": 2, "variable": 2 * may_carry})
        if how == "step":
            return f"(({self.step} + bx) % 3 - 1)"
        if how == "table":
            return f"{self.table(MOST_TRIPS + self.blocks)}[{self.step} + bx]"
        if how == "staged":
            tile = self.allocate((MOST_TRIPS,), "int32")
            self.before.append(f"T.copy({declare(d, 'table', [self.blocks, MOST_TRIPS], 'int32')}[bx, :], {tile})")
            return f"{tile}[{self.step}]"
        name = d.name("v")
        self.before.append(f"{name} = T.alloc_var('int32', init={d.pick(0, 1)})")
        d.pick(self.after, self.after, self.body).append(f"{name} = ({name} + 2) % 3 - 1")
        if self.is_testing or d.chance(60):
            return name
        self.emit(f"{name}_now = {name} * 1")
        return f"{name}_now"

    def source(self, rows, columns, fancy):
        d, parts = self.d, MOST_TRIPS + self.blocks
        dtype = d.pick("int8", "float32", "float8_e4m3fn", "float8_e5m2") if fancy and d.chance(35) else self.dtype
        height, width = parts * rows - d.pick(0, 0, 3, rows + 5), columns * d.pick(1, 1, 2) - d.pick(0, 0, 0, 8)
        flipped = fancy and d.chance(6)
        tensor = declare(d, "x", [width, height] if flipped else [height, width], dtype)
        top = f"({self.uniform()} + 2) * {rows}" if d.chance(25) else f"({self.step} + bx) * {rows}"
        how = d.weighted({"box": 5, "gather": 3, "pages": 2, "seam": 1}) if fancy else "box"
        row, page = lambda i: f"{top} + {i}", d.pick(rows // 2, 8)
        if how == "gather":
            table = self.vector(rows, "int32")
            row = lambda i: f"{top} + {i} + {table(i)} * 5"  # noqa: E731
        elif how == "pages":
            table = self.vector(rows // page, "int32")
            row = lambda i: f"({table(f'({i}) // {page}')} + 2) * {page} + ({i}) % {page}"  # noqa: E731

        def element(i, j):
            return f"{tensor}[{j}, {row(i)}]" if flipped else f"{tensor}[{row(i)}, {j}]"

        found = _Source(element)
        if how == "seam":
            side = self.uniform()
            test = d.pick(lambda i: f"{i} < {page}", lambda i: f"{side} > 0")
            found.value = lambda i, j: f"T.if_then_else({test(i)}, {element(i, j)}, {element(f'{i} + 8', j)})"
        elif fancy and d.chance(30):
            by_rows = d.chance(50)
            scale = self.vector(rows if by_rows else columns, d.pick("float32", self.dtype))
            found.value = lambda i, j: f'T.cast({element(i, j)}, "float32") * {scale(i if by_rows else j)}'
        elif how == "box" and not flipped:
            found.box = lambda a, b, c, e: f"{tensor}[{top} + {a} : {top} + {b}, {c} : {e}]"
        if fancy and d.chance(30):
            limit, flag = height - d.pick(0, 0, 2 * rows + 3), self.uniform()
            masks = lambda i, j: f"{row(i)} < {limit}", lambda i, j: f"{flag} >= 0", lambda i, j: f"{j} < {width - 3}"
            found.mask = d.pick(*masks, lambda i, j: f"({i} < {rows - 8}) & ({flag} < 2)")
        return found

    def load(self, rows, columns, tile=None):
        d, tile = self.d, tile or self.allocate((rows, columns), self.dtype)
        source = self.source(rows, columns, d.chance(55))
        if d.chance(8):
            other, test = self.source(rows, columns, d.chance(30)), f"if {self.uniform()} > 0:"
            sides = ([f"    {line}" for line in self.worded(tile, rows, columns, s)] for s in (source, other))
            self.emit(test, *next(sides), "else:", *next(sides))
        else:
            self.emit(*self.worded(tile, rows, columns, source))
        if d.chance(6):  # part of it is then replaced
            other, part = self.source(rows, columns, False), d.pick(8, rows // 2, rows)
            self.emit(f"T.copy({other.box(0, part, 0, columns)}, {tile}[:{part}, :])")
        return tile

    def worded(self, tile, rows, columns, source):
        d, every = self.d, f"for i, j in T.Parallel({rows}, {columns}):"

        def value(i, j):
            plain = f'T.cast({source.value(i, j)}, "{self.dtype}")'
            zero = f'T.cast(0, "{self.dtype}")'
            return f"T.if_then_else({source.mask(i, j)}, {plain}, {zero})" if source.mask else plain

        def store(i, j):
            return f"{tile}[{i}, {j}] = {value(i, j)}"

        half, side = rows // 2, columns // 2
        wordings = [
            [every, f"    {store('i', 'j')}"],
            [every, f"    value = {value('i', 'j')}", f"    {tile}[i, j] = value"],
            [f"for j, i in T.Parallel({columns}, {rows}):", f"    {store('i', 'j')}"],
            [f"for n in T.Parallel({rows * columns}):", f"    {store(f'n // {columns}', f'n % {columns}')}"],
            [
                f"for i, j in T.Parallel({half}, {columns}):",
                f"    {store('i', 'j')}",
                f"    {store(f'i + {half}', 'j')}",
            ],
            [
                f"for i, j in T.Parallel({rows}, {side}):",
                f"    {store('i', '2 * j')}",
                f"    {store('i', '2 * j + 1')}",
            ],
            [
                f"for i, j in T.Parallel({rows}, {columns // 8}):",
                "    for lane in T.vectorized(8):",
                f"        {store('i', 'j * 8 + lane')}",
            ],
            [
                "for part in T.serial(2):",
                f"    for i, j in T.Parallel({half}, {columns}):",
                f"        {store(f'part * {half} + i', 'j')}",
            ],
        ]
        if source.mask:
            guarded = [every, f"    if {source.mask('i', 'j')}:", f"        {tile}[i, j] = {source.value('i', 'j')}"]
            wordings += [[f"T.clear({tile})", *guarded], [*guarded, "    else:", f"        {tile}[i, j] = 0"]] * 2
        elif source.box:
            pieces = d.pick(
                [(0, half, 0, columns), (half, rows, 0, columns)],
                [(0, rows, 0, side), (0, rows, side, columns)],
                [(half, rows, 0, columns), (0, half + d.pick(0, 4), 0, columns)],
            )
            wordings += [[f"T.copy({source.box(0, rows, 0, columns)}, {tile})"]] * 10
            wordings += [[f"T.copy({source.box(a, b, c, e)}, {tile}[{a}:{b}, {c}:{e}])" for a, b, c, e in pieces]] * 2
        lines = d.pick(*wordings)
        if d.chance(12):
            held = self.allocate((rows, columns), self.dtype, "fragment" if lines in wordings[:3] else "shared")
            lines = [line.replace(f"{tile}[", f"{held}[").replace(f"{tile})", f"{held})") for line in lines]
            lines.append(f"T.copy({held}, {tile})")
        return lines

    def arithmetic(self, scores, totals, vector_chance=25):
        """Statements between the products, some of which must wait for the last and some of which need not."""
        d, shapes = self.d, {scores: self.keys} | dict.fromkeys(totals, self.dim)
        width = max(shapes.values())
        bias = self.load(self.rows, width) if d.chance(25) else None
        line = self.vector(width, "float32") if d.chance(vector_chance) else None
        for _ in range(d.pick(0, 1, 2, 3) + 2 * bool(bias or line)):
            target, terms = d.pick(scores, *totals), ["1", self.uniform()]
            terms += [f"{bias}[i, j]"] * 4 * bool(bias) + ([line("j")] * 3 if line else [])
            lines = [f"for i, j in T.Parallel({self.rows}, {shapes[target]}):"]
            lines += [f"    {target}[i, j] = {d.pick(*terms)} {'-' if self.unless_split() else '+'} {target}[i, j]"]
            self.emit(*([f"if {self.uniform()} > 0:", *(f"    {s}" for s in lines)] if d.chance(12) else lines))
            if d.chance(6):
                self.emit("T.sync_threads()")

    def products(self, totals):
        """A run of products into the totals, perhaps after a first run and arithmetic on its result."""
        d, rows, keys, dim = self.d, self.rows, self.keys, self.dim
        policy = "policy=T.GemmWarpPolicy.FullRow"
        if d.chance(30):
            left = self.load(rows, keys)
            early = {total: self.load(keys, dim) for total in totals}
        else:
            early = {total: self.load(keys, dim) for total in totals if d.chance(40)}
            scores = self.allocate((rows, keys), "float32", "fragment")
            self.emit(f"T.clear({scores})")
            for _ in range(d.pick(1, 1, 2)):
                step, self.step, self.lines = self.step, "0", self.before
                queries = self.load(rows, dim)
                self.step, self.lines = step, self.body
                tile = self.load(keys, dim)
                self.emit(f"T.gemm({queries}, {tile}, {scores}, transpose_B=True, {policy})")
            self.arithmetic(scores, totals)
            left = self.allocate((rows, keys), self.dtype, d.pick("shared", *["fragment"] * 7))
            self.emit(f"for i, j in T.Parallel({rows}, {keys}):", f"    {left}[i, j] = T.int32({scores}[i, j]) % 5 - 2")
            if totals[0] not in early and d.chance(20):
                early[totals[0]] = tile if d.chance(50) else self.load(keys, dim, tile)
        for total in totals:
            self.emit(f"T.gemm({left}, {early.get(total) or self.load(keys, dim)}, {total}, {policy})")
        if d.chance(30):
            self.arithmetic(totals[0], totals, 80) if keys == dim else self.emit("T.sync_threads()")

    def trips(self):
        d, count = self.d, self.d.pick(3, 4, 5, MOST_TRIPS, 1, 2)
        how = d.weighted({"fixed": 4, "scalar": 2, "block": 3, "table": 2}) if self.unless_split() else "fixed"
        if how == "table":
            return f"{self.table(self.blocks)}[bx] + 2"
        return {"fixed": count, "block": f"T.min(bx + {d.pick(0, 1, 3)}, 5)"}.get(how) or d.scalar(d.pick(count, 0))

    def predicates(self):
        """Lines that open branches round the whole iteration."""
        d, lines, self.is_testing = self.d, [], True
        for depth in range(d.weighted({0: 6, 1: 4, 2: 1})):
            test, name = f"{self.uniform()} {d.pick('>= 0', '!= 0', '!= 1', '> 2', '< 0')}", d.name("test")
            if d.chance(30):
                bound = d.pick("bx + 4", d.scalar(d.pick(7, 0, 100)), f"{self.table(self.blocks)}[bx] * 3")
                self.before.append(f"{name}_bound = {bound}")
                test = f"{self.step} * {d.pick(1, 3)} {d.pick('<', '<=', '>', '>=')} {name}_bound"
            forms = [f"if {test}:"], [f"{name} = {test}", f"if {name}:"], [f"if {test}:", "    break", "if True:"]
            lines += [(depth, line) for line in d.pick(*forms)]
        self.is_testing = False
        return lines

    def wishes(self):
        """A stage and an order for each statement: some that are legal, and many that are nearly so."""
        d = self.d
        count = sum(not line.startswith((" ", "else")) for line in (*self.body, *self.after))
        cut = count - d.pick(0, 1, 2, 3, count // 2)
        stages = [int((n >= cut) ^ d.chance(5)) for n in range(count)]
        lagging = [n for n in range(count) if stages[n]]
        sequence = [n for n in range(count) if not stages[n]]
        place = d.rng.randint(0, len(sequence))
        sequence[place:place] = lagging
        for _ in range(d.pick(0, 0, 1, 3)):
            sequence.insert(d.rng.randrange(count), sequence.pop(d.rng.randrange(count)))
        return f", stage={stages}, order={[sequence.index(n) for n in range(count)]}"

    def write(self):
        d = self.d
        totals = [self.allocate((self.rows, self.dim), "float32", "fragment") for _ in range(d.pick(1, 1, 2))]
        rounds, trips = d.pick(0, 0, 0, 0, 2) * self.unless_split(), self.trips()
        self.before += [f"T.clear({total})" for total in totals]
        self.step, self.lines = d.pick("k", "k", "k", f"({MOST_TRIPS - 1} - k)"), self.body
        tests = self.predicates()
        self.products(totals)
        with ExitStack() as outer:
            if rounds:
                outer.enter_context(d.under(f"for turn in {d.pick('T.serial(2)', 'T.Pipelined(2, num_stages=2)')}:"))
            d.emit(*self.before)
            wishes = self.wishes() if not tests and d.chance(40) and self.unless_split() else ""
            if d.chance(8):
                d.emit(f"if {self.table(self.blocks)}[bx] < -1:", "    T.thread_return()")
            # A second loop goes over the same tiles.
            for count in (trips, d.pick("1", "2", "3", "bx % 3"))[: d.pick(1, 1, 2)]:
                with d.under(f"for k in T.Pipelined({count}, num_stages={d.pick(2, 2, 3, 1)}{wishes}):"):
                    d.emit(*("    " * depth + line for depth, line in tests))
                    indent = "    " * (tests[-1][0] + 1 if tests else 0)
                    d.emit(*(indent + line for line in (*self.body, *self.after)))
            if self.to_split and d.chance(40):  # what only the first block of a cluster runs
                self.step, self.lines = "1", []
                self.before = self.lines
                self.arithmetic(totals[0], totals) if self.keys == self.dim else None
                d.emit(*self.lines)
            for total in totals:
                self.store(
                    total, f"(bx * 2 + turn) * {self.rows}" if rounds and d.chance(70) else f"bx * 2 * {self.rows}"
                )

    def store(self, total, top):
        d = self.d
        tensor = declare(d, "y", [2 * self.blocks * self.rows - d.pick(0, self.rows + 3), self.dim], "float32")
        if d.chance(60):
            return d.emit(f"T.copy({total}, {tensor}[{top}, 0])")
        with d.each((self.rows, self.dim)):
            return d.emit(f"{tensor}[{top} + i, j] {d.pick('+=', '-=')} {total}[i, j]")

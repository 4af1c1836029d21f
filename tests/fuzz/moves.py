"""Steps that move tiles: loads, copies between scopes, views, stores and atomics."""

from dataclasses import replace
from math import prod

from tests.fuzz.draft import BYTES, EXACT, SMALL
from tests.fuzz.tensors import window
from tests.fuzz.values import block_condition, element, expression, fitted, mask


def loaded(d, shape, dtype, scope=None):
    tile = d.allocate(shape, dtype, scope)
    refill(d, tile)
    return tile


def refill(d, tile):
    dtype = d.dtype() if d.awkward(12) else tile.dtype
    if d.chance(8) and not d.portable:
        source, shift = window(d, tile.shape, dtype), d.pick(1, 16)
        with d.under(f"if {block_condition(d)}:"):
            d.emit(f"T.copy({source.region(d)}, {tile.name})")
        with d.under("else:"):
            moved = replace(source, origin=(f"{source.origin[0]} + {shift}", *source.origin[1:]))
            d.emit(f"T.copy({moved.region(d)}, {tile.name})")
    elif d.chance(8):
        source = window(d, tile.shape, dtype)
        with d.each(tile.shape) as indices:
            axis, index = d.pick(*zip(source.extents, indices))
            inside = f"{source.origin[axis]} + {index} < {source.name}.shape[{axis}] - {d.pick(0, 0, 1)}"
            d.emit(f"{tile.at(*indices)} = T.if_then_else({inside}, {source.at(*indices)}, T.cast(0, '{dtype}'))")
    elif d.awkward(20):
        flip = -1 if d.chance(25) else 1
        source = window(d, tile.shape[::flip], dtype)
        with d.each(tile.shape) as indices:
            d.emit(f"{tile.at(*indices)} = {source.at(*indices[::flip])}")
    elif tile.scope == "shared" and dtype == tile.dtype and not d.loops and d.awkward(10):
        source = window(d, tile.shape, dtype).region(d)
        d.emit(f"T.async_copy({source}, {tile.name})", "T.ptx_wait_group(0)", "T.sync_threads()")
    elif tile.scope == "shared" and dtype == tile.dtype and not (d.loops or d.in_role) and d.awkward(10):
        landed, source = d.name("landed"), window(d, tile.shape, dtype).region(d)
        d.emit(f"{landed} = T.alloc_barrier({d.threads})", f"T.tma_copy({source}, {tile.name}, barrier={landed})")
        d.emit(f"T.barrier_arrive({landed})", f"T.barrier_wait({landed}, 0)")
    else:
        hint = ", disable_tma=True" * d.awkward(5)
        d.emit(f"T.copy({window(d, tile.shape, dtype).region(d)}, {tile.name}{hint})")


def converted(d, tile, dtype, scope=None, limit=None):
    """A new tile with the same values, or with them folded where they exceed the limit or the type."""
    result, tile.is_read = d.allocate(tile.shape, dtype, scope), True
    rounds = dtype == "float16" or (dtype == "bfloat16" and not (d.portable and "int" in tile.dtype))
    if tile.bound <= min(limit or EXACT[dtype], EXACT[dtype]):
        d.emit(f"T.copy({tile.name}, {result.name})")
        result.bound = tile.bound
    elif limit is None and rounds and tile.bound < 2**15:  # to an integer
        d.emit(f"T.copy({tile.name}, {result.name})")
        result.bound = 2 * tile.bound
    else:
        with d.each(tile.shape) as indices:
            d.emit(f"{result.at(*indices)} = {fitted(element(tile, *indices), dtype, SMALL).text}")
    return result


def some_tile(d, test=lambda tile: True):
    return d.known(test) or d.offer(loaded(d, (d.extent(), d.extent()), d.dtype()))


def load(d):
    like = d.known() if d.chance(50) else None
    d.offer(loaded(d, like.shape if like else d.shape(), d.dtype()))


def reload(d):
    tile = some_tile(d, lambda tile: tile.is_read)
    refill(d, tile)
    d.offer(tile)


def copy(d):
    tile = some_tile(d)
    d.offer(converted(d, tile, d.dtype() if d.chance(50) else tile.dtype, d.pick("shared", "fragment")))


def transpose(d):
    tile = some_tile(d, lambda tile: len(tile.shape) == 2)
    result, tile.is_read = d.allocate(tile.shape[::-1], tile.dtype, bound=tile.bound), True
    d.emit(f"T.transpose({tile.name}, {result.name})")
    d.offer(result)


def through_global(d):
    """The block reads back what it stored."""
    tile = some_tile(d)
    place, tile.is_read = window(d, tile.shape, tile.dtype, exclusive=True, stem="y"), True
    result = d.allocate(tile.shape, tile.dtype, bound=tile.bound)
    d.emit(f"T.copy({tile.name}, {place.region(d)})", "T.sync_threads()", f"T.copy({place.region(d)}, {result.name})")
    d.offer(result)


def store_some_rows(d):
    tile = some_tile(d)
    rows, place = d.scalar(d.rng.randint(0, tile.shape[0])), window(d, tile.shape, tile.dtype, True, "y")
    if d.chance(50) and tile.shape[0] > 1:
        part = replace(place, extents=place.extents | {min(place.extents): rows})
        return d.emit(f"T.copy({tile.at(f'0:{rows}', *[':'] * (len(tile.shape) - 1))}, {part.region(d)})")
    with d.each((rows, *tile.shape[1:])) as indices:
        d.emit(f"{place.at(*indices)} = {tile.at(*indices)}")


def part_of(d, tile, extents):
    starts = (d.pick(0, whole - part, d.rng.randint(0, whole - part)) for whole, part in zip(tile.shape, extents))
    factor = f"{d.pick(*d.counters).name} % 2 * " if d.chance(30) else ""
    return tile.at(*(f"{factor}{start} : {factor}{start} + {extent}" for start, extent in zip(starts, extents)))


def smaller(d, tile):
    return [d.pick(extent, max(extent // 2, 1), d.rng.randint(1, extent)) for extent in tile.shape]


def take_part(d):
    tile = some_tile(d)
    part = d.allocate(extents := smaller(d, tile), tile.dtype, bound=tile.bound)
    d.emit(f"T.copy({part_of(d, tile, extents)}, {part.name})")
    d.offer(part)


def overwrite_part(d):
    tile = some_tile(d)
    part = part_of(d, tile, extents := smaller(d, tile))
    if d.chance(30):
        d.emit(f"T.fill({part}, {d.pick(0, 1, -2)})")
    elif d.chance(50):
        d.emit(f"T.copy({loaded(d, extents, tile.dtype).name}, {part})")
    else:
        d.emit(f"T.copy({window(d, extents, tile.dtype).region(d)}, {part})")
    d.offer(tile)


def view(d):
    """The view takes its tile's place, so that no loop reaches one element under two names."""
    tile = some_tile(d, lambda tile: tile.depth == d.depth and tile.room is None)
    alias, count = replace(tile, name=d.name("v")), prod(tile.shape)
    if tile.dtype in ("int32", "int16") and d.chance(50):
        alias.dtype, alias.bound = "int8", 128
        alias.shape = (*tile.shape[:-1], tile.shape[-1] * BYTES[tile.dtype])
        d.emit(f'{alias.name} = T.view({tile.name}, {alias.shape}, "int8")')
    else:
        last = d.pick(*(n for n in range(1, 257) if count % n == 0))
        group = d.pick(*(n for n in range(1, 33) if tile.shape[-1] % n == 0))
        split = (*tile.shape[:-1], tile.shape[-1] // group, group)
        alias.shape = d.pick((count,), (count // last, last), split if len(split) <= 3 else (count // group, group))
        d.emit(f"{alias.name} = T.reshape({tile.name}, {alias.shape})")
    d.tiles.remove(tile)
    d.offer(alias)


def store(d, tile=None):
    tile = tile or some_tile(d)
    tile.is_read = True
    kind = d.weighted({"copy": 5, "staged": 3, "loop": 2, "update": 1, "atomic": 2 * (not d.portable)})
    if kind == "atomic":
        return _atomic(d, tile)
    if kind == "staged" and tile.scope == "fragment":
        tile = converted(d, tile, d.pick(tile.dtype, "float16", "bfloat16"), "shared")
    dtype = d.pick("float32", "float16", "int32") if tile.bound < 2000 and d.awkward(30) else tile.dtype
    flip = -1 if kind == "loop" and d.chance(25) else 1
    target = window(d, tile.shape[::flip], dtype, exclusive=True, stem="y")
    if kind in ("copy", "staged"):
        return d.emit(f"T.copy({tile.name}, {target.region(d)})")
    with d.each(tile.shape) as indices:
        value, place = element(tile, *indices), target.at(*indices[::flip])
        if kind == "update" and BYTES[dtype] > 1:
            d.emit(f"{place} += {fitted(value, dtype, EXACT[dtype] - SMALL).text}")
        elif d.chance(50):
            with d.under(f"if {mask(d, indices, tile.shape)}:"):
                d.emit(f"{place} = {value.text}")
        else:
            d.emit(f"{place} = {fitted(expression(d, value, dtype, indices, tile.shape), dtype).text}")


def _atomic(d, tile):
    operator = d.pick("add", "add", "add", "max", "min")
    updates = prod(counter.count for counter in d.counters) if operator == "add" else 1
    dtypes = [name for name in ("float32", "int32", "float16", "bfloat16") if EXACT[name] > SMALL * (updates + 1)]
    dtype = d.pick(*dtypes)
    limit, target = (EXACT[dtype] - SMALL) // updates, window(d, tile.shape, dtype, stem="y")
    if tile.bound <= limit and d.chance(50):
        return d.emit(f"T.atomic_{operator}({target.region(d)}, {tile.name})")
    with d.each(tile.shape) as indices:
        d.emit(f"T.atomic_{operator}({target.at(*indices)}, {fitted(element(tile, *indices), dtype, limit).text})")


def exchange(d):
    """Atomics whose old values are used, each on an element of its own."""
    tile, dtype = some_tile(d), d.pick("int32", "float32")
    place, result = window(d, tile.shape, dtype, exclusive=True, stem="y"), d.allocate(tile.shape, dtype)
    with d.each(tile.shape) as indices:
        operands = f"{place.at(*indices)}, {fitted(element(tile, *indices), dtype, SMALL).text}"
        d.emit(f"{result.at(*indices)} = T.atomic_{d.pick('add', 'max')}({operands}, return_prev=True)")
    d.offer(result)


def histogram(d):
    tile, dtype = some_tile(d), d.pick("int32", "float32")
    bins = d.allocate((d.pick(7, 1, 32),), dtype, "shared", SMALL * prod(tile.shape))
    d.emit(f"T.clear({bins.name})")
    if bins.scope == "shared":
        with d.each(tile.shape) as indices:
            value = element(tile, *indices)
            place = bins.at(f"({fitted(value, 'int32').text} + {indices[0]}) % {bins.shape[0]}")
            d.emit(f"T.atomic_add({place}, {fitted(value, dtype, SMALL).text})")
        if d.chance(40) and not d.portable:
            with d.each(bins.shape):
                d.emit(f"T.atomic_max({bins.at(f'{bins.shape[0] - 1} - i')}, -2)")
    d.offer(bins)

from tilewright.runtime import cache


def __getattr__(name: str) -> str:
    if name != "TILELANG_CACHE_DIR":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return str(cache.folder())

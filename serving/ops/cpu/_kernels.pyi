def instruction_sets() -> list[tuple[str, int]]: ...
def set_threads(threads: int, /) -> None: ...
def linear(layer: tuple[float, ...], x: int, residual: int, out: int, rows: int, /) -> None: ...
def attention(
    layer: tuple[float, ...], metadata: tuple[int, ...], qkv: int, out: int, /
) -> None: ...
def move(
    keys: int,
    values: int,
    layers: int,
    pages: int,
    kv_heads: int,
    head_dim: int,
    slots: int,
    pairs: int,
    /,
) -> None: ...

def kernels() -> tuple[int, int]:
    """Return the addresses of the kernels `all_reduce` and `all_gather`."""

def lock_byte(file: int, byte: int, /) -> None:
    """Lock one byte of a file, until this opening of it is closed."""

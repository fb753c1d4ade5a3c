"""The types that every part of the engine shares. They import nothing else of `serving`."""

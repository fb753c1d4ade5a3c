"""Records that cross processes, and the stores that hold them."""

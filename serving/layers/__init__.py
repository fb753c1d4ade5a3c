"""The layers that model families are built from. They run on any back end and number of ranks."""

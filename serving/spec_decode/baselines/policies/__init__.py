"""Ways to grow a draft tree from what the sources propose."""

"""Sources of likely continuations, and the tree that merges them."""

"""Published methods, kept for comparison. The default method imports none of them."""

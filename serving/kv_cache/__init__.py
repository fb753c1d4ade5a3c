"""The paged cache of keys, values and hidden states: allocation, prefix reuse and sizing."""

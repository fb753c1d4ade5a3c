"""Draft models for which the cheaper proposers draft in turn (staged speculative decoding)."""

"""The drafters' networks, and their serialised weights."""

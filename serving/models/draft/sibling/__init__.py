"""A sibling: a small pretrained model with the target's vocabulary, served at 5 bits."""

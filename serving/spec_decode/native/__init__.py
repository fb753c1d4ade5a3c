"""The default method's training-free proposers and its policy, in C."""

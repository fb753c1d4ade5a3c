"""The CPU back end: C kernels, and the weight layouts that they read."""

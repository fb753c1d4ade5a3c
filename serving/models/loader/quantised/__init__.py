"""Quantised safetensors folders: compressed-tensors, AWQ, GPTQ and FP8."""

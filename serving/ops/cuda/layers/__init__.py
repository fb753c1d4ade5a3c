"""The CUDA layers that hold weights and no cache."""

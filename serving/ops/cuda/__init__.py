"""The CUDA back end. Under TRITON_INTERPRET=1 it also runs, slowly, on CPU tensors."""

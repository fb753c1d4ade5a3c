"""The plain torch back end: the reference for the kernels, and the fall-back without them.

torch picks its summation order by shape. So that batching cannot change a result, products here
always have one shape, and all else is done for each token on its own.
"""

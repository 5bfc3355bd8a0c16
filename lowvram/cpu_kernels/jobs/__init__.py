"""The int64 arrays that kernels are given, field by field. Filling one in does not need numba."""

WIDTH = 16  # floats that the workers handle at once

DONE, NO_MEMORY, NO_EXPERT, NO_ROW = range(4)  # what a kernel returns

"""What the formats and the fit share with the CPU kernels, whose build must not wait for torch to be imported."""

# MXFP4's 16 values are 0, 0.5, 1, 1.5, 2, 3, 4, 6 and their negatives. Doubled, and plus 16, each is a code of int5.
MXFP4_CODES = tuple(16 + sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))

# Each end of the grid is tried at ENDS places, counted in codes inwards from the group's extreme weight.
ENDS, FIRST_END, END_STEP = 6, -0.75, 0.35
POLISHES = 1  # further steps from the best

MOST_UNQUANTIZED_ROWS = 8  # that our CPU kernel multiplies by unquantized weights; beyond them, torch is as quick

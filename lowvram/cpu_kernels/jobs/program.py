"""A table of operations.

A row is a kind and its arguments. An elementwise row has the addresses of the result and of two operands, the counts of
four nested loops, and then each tensor's four strides in bytes.
"""

COPY, ADD, SUBTRACT, MULTIPLY, DIVIDE, RSQRT, SIGMOID, SILU, TANH, GELU, EXP = range(11)
DOT, MAXIMUM = 11, 12  # of the innermost loop
CALL, APPEND, LOOK_UP, TOP = range(13, 17)
LOOPS, ROW = 4, 20

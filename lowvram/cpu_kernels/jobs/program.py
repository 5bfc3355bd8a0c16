"""A table of operations, and the job that runs part of it for some tokens.

A row is a kind and its arguments. An elementwise row has the addresses of the result and of two operands, the counts of
four nested loops, and then each tensor's four strides in bytes.

Rows of the kinds before CALL are run for each token. From PITCHES on, they have the bytes by which each of their first
three arguments moves from one token to the next; or, as a negative number, from one thread to the next.
"""

COPY, ADD, SUBTRACT, MULTIPLY, DIVIDE, RSQRT, SIGMOID, SILU, TANH, GELU, ERF_GELU, RELU, EXP = range(13)
DOT, MAXIMUM = 13, 14  # of the innermost loop
COS, SIN, FROM_INT64 = range(15, 18)  # a number at a time, for the few that a rotation needs
LOOK_UP, TOP, CALL, APPEND = range(18, 22)
IS_MATMUL = 3  # in a CALL row, after its function and its job
LOOPS, PITCHES, ROW = 4, 20, 23

POOL, WORKER, THREADS, TOKENS, TABLE, COUNT, JOINER, SHARER, TEAM_SIZE = range(9)
FIRST, END, TEAM, STATUS, FIELDS = range(9, 14)  # the rows that the threads are at, their team, and how they fared

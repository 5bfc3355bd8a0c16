"""A matmul. A plain one is a stack of one expert.

It may have several parts, which are weights of one format that multiply the same input: threads are then woken once.
With a GATE there are two, and one result: the activation of the first's product, times the second's.
"""

# What the caller fills in. Row i of a part's result is row i // REPEATS of X times expert IDS[i].
POOL, ROUNDER, MULTIPLIER, TILE, THREADS, BITS, X, ROWS, SPANS, IDS, EXPERTS, REPEATS, GATE = range(13)
ALL_BLOCKS, PARTS = 13, 14
CODES, SCALES, STEPS, EXPERT_BLOCKS, OUT, BLOCKS, PART = range(7)  # of each part, from PARTS on
MOST_PARTS = 3
RECORDS, PLACES, BATCHES, BATCH_TABLE, REMAINDERS = range(PARTS + MOST_PARTS * PART, PARTS + MOST_PARTS * PART + 5)
FIELDS = 40  # after which each thread has a count of the tasks taken from its share

GATES = (None, "silu", "gelu")

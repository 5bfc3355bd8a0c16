"""Attention over a cache, of a few queries or of a prompt's."""

POOL, WORKER, THREADS, BATCH, KV_HEADS, GROUP, QUERIES, KEY_WIDTH, VALUE_WIDTH, KIND = range(10)
EXTENTS, QUERY, SINKS, OUT, SCALE, CAP, SPANS, PARTS = range(10, 18)  # the scale and the cap are float64
NEXT_TASK, FIELDS = 32, 40

FLOAT32, FLOAT16, BFLOAT16, INT8 = range(4)  # a cache's kind

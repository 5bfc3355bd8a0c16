"""A few rows of float32 times weights [n, k] of one of `attention.py`'s kinds of float."""

POOL, WORKER, THREADS, X, WEIGHTS, OUT, ROWS, N, K, KIND, FIELDS = range(11)

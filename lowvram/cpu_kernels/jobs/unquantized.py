"""A few rows of float32 times weights [n, k]. Those, the bias and the result are of one of `attention.py`'s kinds."""

POOL, WORKER, THREADS, X, WEIGHTS, OUT, BIAS, ROWS, N, K, KIND, FIELDS = range(12)

"""`lowvram bench`."""


def bench() -> None:
    raise NotImplementedError

"""`lowvram serve`."""


def serve() -> None:
    raise NotImplementedError

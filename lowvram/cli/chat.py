"""`lowvram chat`."""


def chat() -> None:
    raise NotImplementedError

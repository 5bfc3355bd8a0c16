"""`lowvram quantize`."""


def quantize() -> None:
    raise NotImplementedError

"""A cast of a packed weight is a copy in meaning, but takes no memory until it or its source is written to."""

from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor

from lowvram.weights.packed import Packed


class Owner:
    """A weight with all its views."""

    def __init__(self, packed: Packed, is_cast: bool = False) -> None:
        self.codes, self.is_cast, self._views = packed.codes, is_cast, WeakSet[Packed]()

    def add(self, view: Packed) -> None:
        if self.is_cast:  # no other ever moves
            self._views.add(view)

    def _move(self) -> None:
        parts = {id(part): part for view in self._views for part in view.tensors} | {id(self.codes): self.codes}
        old = {part.untyped_storage().data_ptr(): part.untyped_storage() for part in parts.values()}
        new = {address: storage.clone() for address, storage in old.items()}
        for part in parts.values():
            storage = new[part.untyped_storage().data_ptr()]
            part.data = part.new_empty(0).set_(storage, part.storage_offset(), part.shape, part.stride())

    def cast(self, packed: Packed) -> tuple[Packed, "Owner"]:
        owner = Owner(twin := packed.map(Tensor.detach), is_cast=True)
        if type(twin.codes) is Tensor:  # and not a tracer's stand-in
            _sharing.update({self: None, owner: None})
        return twin, owner

    def before_write(self) -> None:
        """Of those that share its memory, the oldest stays: a replay may hold its addresses."""
        if self in _sharing:
            memory = self.codes.untyped_storage().data_ptr()
            oldest, *later = (one for one in list(_sharing) if one.codes.untyped_storage().data_ptr() == memory)
            for owner in later if self is oldest else [self]:
                owner._move()


_sharing = WeakKeyDictionary[Owner, None]()  # the oldest first

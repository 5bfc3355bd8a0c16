"""What a checkpoint's weights have been through, where they are quantized already."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from lowvram.errors import some_of
from lowvram.weights.formats import FORMATS


@dataclass(frozen=True)
class Prior:
    """Of one tensor."""

    format: str  # the narrowest of ours that keeps its quality
    exact: bool  # whether that format holds its codes as they are
    undone_by: str | None = None  # the format whose rounding would take back an adapter that is merged into it
    merges: bool = False  # whether two of its codes become one all the same, which is a second rounding

    def off_grid(self) -> "Prior":
        """Once its values lie on no grid of ours. Two more bits add a sixteenth to the first rounding's loss."""
        return Prior("int6" if FORMATS[self.format].bits == 4 else "int8", False) if self.exact else self


@dataclass(frozen=True)
class Provenance:
    scheme: str = ""  # as a plan names it
    priors: Mapping[str, Prior] = field(default_factory=dict)  # by tensor
    saved: str | None = None  # the precision at which lowvram saved it
    notes: tuple[str, ...] = ()

    def as_saved(self, precision: str | None) -> bool:
        """Whether a load that asks for this precision leaves a saved model as it is."""
        return self.saved is not None and precision in (None, self.saved)

    def bounds(self, precision: str | None) -> Mapping[str, Prior]:
        """The priors that tensors are not widened past. One who asks for floats or for int8 gets them."""
        return self.priors if precision not in ("none", "int8") or self.as_saved(precision) else {}

    def kept(self, formats: Mapping[str, str]) -> set[str]:
        """The tensors that keep their codes."""
        return {name for name, prior in self.priors.items() if prior.exact and formats.get(name) == prior.format}

    def _intact(self, formats: Mapping[str, str]) -> set[str]:
        return {name for name in self.kept(formats) if not self.priors[name].merges}

    def risks(self, formats: Mapping[str, str]) -> Iterator[str]:
        if again := (self.priors.keys() & formats.keys()) - self._intact(formats):
            to = some_of({formats[name] for name in again})
            yield (
                f"{len(again):,} of the {len(self.priors):,} tensors that are stored as {self.scheme} are quantized a "
                f"second time, to {to}. The losses add up: the float model that they were made from would lose less."
            )

    def explanations(self, formats: Mapping[str, str]) -> Iterator[str]:
        kept = self._intact(formats)
        if self.saved and kept == formats.keys():
            yield "The model keeps the formats that it was saved in, whatever the recipe. `precision` changes them."
        elif kept:
            yield f"{len(kept):,} tensors that are stored as {self.scheme} keep their codes."
        yield from self.notes

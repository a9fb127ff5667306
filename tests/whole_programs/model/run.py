"""The state of one run of the model."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from ..program import Program


class Fault(Exception):
    """The program has stored outside a field or a vector, or used a load from outside one."""


class Undecided(Exception):
    """Finite differences cannot tell the derivative."""


@dataclass
class Run:
    now: ClassVar["Run"]

    program: Program
    literals: set[float]
    # The values at explicit cuts and the outcomes of branches, in the run that this one is a small step from.
    base: "Run | None" = None
    held: list[float] = field(default_factory=list)
    outcomes: list[Any] = field(default_factory=list)
    # The kinds of error and of warning that the program may get.
    allowed: set[str] = field(default_factory=set)
    has_started: bool = False
    has_launched: bool = False
    has_stripped: bool = False
    in_kernel: bool = False
    in_torch_no_grad: bool = False
    # The arrays whose loads are constants in this kernel.
    stopped: list[Any] = field(default_factory=list)
    # Inside `no_grad`, the old value of each element that has been written.
    overwritten: dict[tuple[Any, int], Any] | None = None
    # The arrays that calls with partners have read: the present one, if any, and those that have returned.
    read_by_call: set[Any] | None = None
    read_by_earlier_calls: set[Any] = field(default_factory=set)

    def hold(self, value: float) -> float:
        """An explicit cut, whose value a small step leaves as it is."""
        if self.has_started:
            self.held.append(self.base.held[len(self.held)] if self.base else value)
            return self.held[-1]
        return value

    def decide(self, outcome: Any, margin: float) -> Any:
        if 0 < abs(margin) < 1e-9 or (self.base and self.base.outcomes[len(self.outcomes)] != outcome):
            raise Undecided("near a kink")
        self.outcomes.append(outcome)
        return outcome

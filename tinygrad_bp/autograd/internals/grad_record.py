"""What has become of a Value's gradients, recorded as it happens so that `diagnose` need not guess.

A loop that clears `.grad`, runs one backward pass and updates has nothing to record after its second step.
"""

from dataclasses import dataclass

import numpy as np

from ..base.types import Operand


@dataclass(slots=True)
class GradRecord:
    data: Operand  # the Value's numbers at the last entry
    was_updated: bool = False  # whether they have ever been seen to change
    discarded: int = 0  # gradients that were cleared while they stood still
    empty_steps: int = 0  # steps of an optimiser that found no gradient at all
    added: int = 0  # backward passes that found `.grad` not empty, since it was last cleared
    updates: int = 0  # changes to the numbers between those passes

    def differs_from(self, data: Operand) -> bool:
        return data is not self.data and not np.array_equal(data, self.data, equal_nan=True)

    def note_data(self, data: Operand) -> None:
        if self.differs_from(data):
            self.was_updated = True
            self.updates += 1
        self.data = data

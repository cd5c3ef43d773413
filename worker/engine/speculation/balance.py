"""The time that guessing has saved, in plain steps, over all batch sizes.

While it is overdrawn the policy takes only clear gains, or none, so errors in its estimates lose
little more than the allowance.
"""

_OPENING, _MOST = 4.0, 12.0  # the balance at first, and its cap
_ALLOWANCE = 0.005  # Each step adds this to the balance, which pays for trials.
_MOST_DEBT = 2.0  # Slow steps alone can leave this debt, which the allowance repays in 400 steps.


class Balance:
    """Tells a debt for wrong guesses from a debt for slow steps.

    When a device slows down, steps with guesses look costly until plain steps are timed again.
    That debt is no reason to stop guessing.
    """

    def __init__(self) -> None:
        self.saved = _OPENING
        self._at_usual_pace = _OPENING  # `saved`, had each step taken the time expected of it

    @property
    def guesses_held(self) -> bool:
        """Whether enough guesses were right to pay for their steps, at those steps' usual pace."""
        return self._at_usual_pace > 0

    def record(self, tokens: float, cost: float, expected_cost: float) -> None:
        """A step gave each reply that many tokens. Its costs are in plain steps."""
        self.saved = min(_MOST, self.saved + tokens - cost + _ALLOWANCE)
        self._at_usual_pace = min(_MOST, self._at_usual_pace + tokens - expected_cost + _ALLOWANCE)
        if self.guesses_held:
            self.saved = max(self.saved, -_MOST_DEBT)

"""Which step a bus is at, and who numbers its steps."""


class StepCounter:
    """A program numbers its steps with `step()`. So may a trainer's callback, or the plain loop."""

    __slots__ = ("_is_offered", "is_programs", "latest", "open_ended")

    def __init__(self) -> None:
        self.latest: int | None = None
        """The last step to end. Events are logged with it."""
        self.is_programs = False
        """Whether the program has taken the numbering over, so that nobody else may end a step."""
        self.open_ended: object = None
        """The plain loop's timer between two calls. Only an update shows that it was in a step."""
        self._is_offered = False

    def move_to(self, step: int | None) -> None:
        """Set the step, and close no window. None is before the first step."""
        self.latest = step

    def offer_to_program(self) -> None:
        """For timers that the program did not ask for: they number steps until it does so."""
        self._is_offered = True
        self.is_programs = False

    def note_programs_step(self) -> None:
        self.is_programs = self._is_offered

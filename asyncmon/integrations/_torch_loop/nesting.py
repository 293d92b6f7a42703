"""Where the loop's timers lie among the script's own.

No timer runs for a whole step, so the paths are worked out here. One of the script's lies *around*
the step if it began before the first, has outlasted one, or holds an evaluation or a checkpoint.
Any other lies inside it. A step that was well under way when such a timer began lies beside that.
"""

from asyncmon._metrics.series.samples import Path
from asyncmon._metrics.timers import blocks
from asyncmon._metrics.timers.blocks import Block
from asyncmon._runtime import clock
from asyncmon.integrations._step_log import CHECKPOINT, EVAL, STEP

_SLACK_NS = 10_000_000  # a loop gets from one epoch's last update to the next's timer in that


class Nesting:
    def __init__(self) -> None:
        self._running: list[Block] = []  # the script's, at the latest lap, outermost first
        self._around: list[Block] = []  # those of them that lie around the step
        self._at_update: list[Block] = []
        self._outlasting: set[str] = set()  # the names of those that have outlasted a step
        self._is_first = True
        self._step_began_ns = clock.now_ns()  # or went on, after a pause

    def place(self, lap: Block, name: str, is_in_context: bool) -> Path:
        """Set the path of a lap that has just begun. Return the names that lie around the step."""
        if is_in_context:
            self._running = [] if lap.previous is None else _running_around(lap)
        if not self._running:
            self._is_first = False
            lap.path = (name,) if name in (STEP, EVAL, CHECKPOINT) else (STEP, name)
            return ()
        if self._is_first:
            self._step_began_ns = lap.start
        if self._is_first or name in (EVAL, CHECKPOINT):
            self._is_first = False
            self._around = self._running
        around, inside = self._sort()
        blocks.take_time_of(lap, self._around)
        is_phase = name not in (STEP, EVAL, CHECKPOINT)
        if name not in (EVAL, CHECKPOINT) and (holding := self._holding_whole_step()) != around:
            around = holding
            inside = (*around, STEP)
        lap.path = (*inside, name) if is_phase else (*around, name)
        return around

    def note_update(self) -> None:
        self._at_update = self._running
        self._step_began_ns = clock.now_ns()

    def note_next_step(self) -> None:
        for block in self._at_update:
            if not block.has_ended:
                self._outlasting.add(block.name)
        self._at_update = []

    def note_pause(self) -> None:
        """The latest lap turns out to be a pause's."""
        self._around = self._running
        self._step_began_ns = clock.now_ns()

    def _holding_whole_step(self) -> Path:
        latest = self._step_began_ns + _SLACK_NS
        return tuple(block.name for block in self._around if block.start <= latest)

    def _sort(self) -> tuple[Path, Path]:
        """Give each of the script's its path. Return the step's parent's, and a phase's."""
        running = [block for block in self._running if not block.has_ended]
        count = 0
        for position, block in enumerate(running, 1):
            if block in self._around or block.name in self._outlasting:
                count = position
        self._around = running[:count]
        around: Path = ()
        for block in self._around:
            around = (*around, block.name)
            block.path = around
        inside = (*around, STEP)
        for block in running[count:]:
            inside = (*inside, block.name)
            block.path = inside
        return around, inside


def leave_step_to_script(running: list[Block]) -> None:
    """The script turns out to time its steps itself, and its first timer has begun inside ours."""
    for block in running:
        if block.path is not None and block.path.count(STEP) > 1:
            position = block.path.index(STEP)
            block.path = block.path[:position] + block.path[position + 1 :]


def _running_around(lap: Block) -> list[Block]:
    running = []
    block = lap.previous
    while block is not None:
        if not block.has_ended:
            running.append(block)
        block = block.previous
    return running[::-1]

"""What a stat's name says that it measures. Only whole words count: `retrieval` is no `eval`."""

import functools
import re
from collections.abc import Callable

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_STEP = re.compile(r"(.*[/._])?(step|iteration)")


def is_step(name: str) -> bool:
    """Whether a timer of this name times a whole step, be it of training or of something else."""
    return _STEP.fullmatch(name) is not None


def is_training_step(name: str) -> bool:
    return is_step(name) and not is_other_than_training(name)


def _has_word(words: str) -> Callable[[str], bool]:
    """`words` is a pattern of singulars, with a space between two that follow each other."""
    pattern = rf"\b({words})(s|es)?\b"  # compiled at its first use, as most programs need none

    @functools.lru_cache(maxsize=1024)
    def has_word(name: str) -> bool:
        return re.search(pattern, " ".join(_WORD.findall(name)).lower()) is not None

    return has_word


_EVALUATION = "eval|evaluat(e|ing|ion|or)|val|valid|validat(e|ing|ion|or)|test|testing"

is_evaluation = _has_word(_EVALUATION)
may_be_counted_apart = _has_word(f"{_EVALUATION}|epoch")
is_other_than_training = _has_word(
    f"{_EVALUATION}|optim|optimi[sz](e|er|ation)|env|vecenv|environment|sched|scheduler?"
)
is_chore = _has_word(f"{_EVALUATION}|checkpoint(ing|er)?|ckpt|sav(e|ing|er)")
is_input = _has_word(
    "data|dataset|(data)?load(er|ing)?|(mini|micro)?batch|(pre)?fetch(ing|er)?|(de)?queue|input"
)
is_compute = _has_word("forward|fwd|comput(e|ing|ation)")
is_backward = _has_word("backward|bwd")
is_collective = _has_word(
    "(all)?reduce|reducescatter|all ?gather|all ?to ?all|broadcast|barrier|collective|nccl|gloo"
    "|wait(ing)?|sync|synchroni[sz](e|ation)|comm|communicat(e|ion)"
)
is_handing_over = _has_word("put|enqueue|send(ing)?|idle")
is_queue = _has_word("queue")

"""Prompts that are made up, and the mark that keeps a real one out of a prefix cache."""

import os
import random
from dataclasses import dataclass
from typing import Any, NamedTuple

from asyncmon._runtime.checks import check_int

# One for each value of a byte. They are so common that a tokenizer has one token for each.
_WORDS = """
    action age agency air animal answer area arm art artist author back ball bank bed black blue
    board book box car care career case center change choice city class clear close coffee cold
    college color company control cost country couple course court data day doctor dog door
    early effect effort end energy event eye face fact factor family father field figure film
    fire fish floor foot force form friend fund future game garden glass goal gold good green
    ground group hair hand head health heart high history home horse hour house idea image
    island issue job kind land large late law leader letter level life light line list long lot
    love low man market matter media member milk mind minute model moment money month morning
    mother movie music name nation nature need new news night north number office oil old open
    order others page paper parent part party patient people period person phone picture piece
    place plan plant player point policy power price problem process product program project
    rain rate reason record red report rest result right river road role room rule scene school
    sea season second sense series service ship short show side sign simple site size small snow
    society son song sound source south space sport spring star state step stock store story
    street strong student study summer sun support system table tax teacher team test thing time
    top town train tree truth type use value view voice wall warm water way week white wife wind
    window winter woman word work world year young
""".split()  # noqa: SIM905
_TASK = ". Write a long story."  # for a server that cannot be told to ignore the answer's end
_FEWEST_WORDS = 4  # With fewer, prompts would repeat.
_LONGEST = 10_000_000  # tokens

# Not the run's seed, with which the next invocation would send the same prompts again.
_chance = random.SystemRandom()


@dataclass(frozen=True)
class RandomPrompt:
    """An input for `OpenAITarget` that stands for other random words in each call.

    Args:
        input_len: The prompt's tokens as the server counts them, with its chat template.
        output_len: The answer's tokens. None leaves that to the model, and to the target's `body`.
        prefix_len: So many more tokens come first, and are the same in every call. A server's
            prefix cache can serve them.
    """

    input_len: int = 1024
    output_len: int | None = 128
    prefix_len: int = 0

    def __post_init__(self) -> None:
        check_int(self.input_len, "input_len", 1)
        check_int(self.prefix_len, "prefix_len", 0)
        if self.output_len is not None:
            check_int(self.output_len, "output_len", 1)
        if self.input_len + self.prefix_len > _LONGEST:
            raise ValueError(
                f"a prompt of {self.input_len + self.prefix_len:,} tokens is too long: "
                f"keep input_len and prefix_len within {_LONGEST:,}"
            )


class WordCost(NamedTuple):
    """How many tokens a server makes of a prompt of random words."""

    each: float = 1.0
    fixed: float = 6.0
    """For the chat template, and the words that ask for a story."""

    def words_for(self, tokens: int) -> int:
        return round((tokens - self.fixed) / self.each)


def text_of(prompt: RandomPrompt, cost: WordCost, *, is_new: bool) -> str:
    """Unless it `is_new`, it is the same in each call."""
    shared = round(prompt.prefix_len / cost.each)
    own = max(cost.words_for(prompt.input_len + prompt.prefix_len) - shared, _FEWEST_WORDS)
    if is_new or shared:
        return _spelled(_same_picks(shared) + os.urandom(own))
    return _spelled(_same_picks(own))


def probe_text(words: int) -> str:
    """Its first word is always the same: with no space ahead of it, a word may be two tokens."""
    return _spelled(bytes(1) + os.urandom(words - 1))


def _same_picks(count: int) -> bytes:
    return random.Random(count).randbytes(count)


def _spelled(picks: bytes) -> str:
    """A prompt with a word for each byte."""
    return " ".join(map(_WORDS.__getitem__, picks)) + _TASK


def marked(body: dict[str, Any]) -> dict[str, Any]:
    """A copy of a request whose prompt begins as no other does."""
    mark = f"[{_chance.randrange(10**8):08}] "
    body = dict(body)
    if "prompt" in body:
        body["prompt"] = _after(mark, body["prompt"])
    match body.get("messages"):
        case [dict() as first, *others]:
            body["messages"] = [first | {"content": _after(mark, first.get("content"))}, *others]
    match body.get("tools"):  # Many templates put them ahead of the messages.
        case [{"function": dict() as function} as first, *others]:
            description = _after(mark, function.get("description"))
            body["tools"] = [first | {"function": function | {"description": description}}, *others]
    return body


def _after(mark: str, content: Any) -> Any:
    match content:
        case str() | None:
            return mark + (content or "")
        case [dict(), *_]:  # the parts of a message
            return [{"type": "text", "text": mark}, *content]
        case [str(), *_]:  # several prompts
            return [mark + text for text in content]
    return content  # token ids, for which we have no tokenizer

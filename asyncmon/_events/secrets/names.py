"""What the name of a key, an option or a variable says about its value."""

import enum
import functools
from collections.abc import Callable

from asyncmon._events.secrets.spans import compiled

KeyTest = Callable[[str], object]

LONGEST_NAME = 100  # of a longer one, only the end counts


class Suspicion(enum.Enum):
    """How surely a name stands for a secret. The less sure, the more the value decides."""

    NONE = enum.auto()
    POSSIBLE = enum.auto()  # `deploy_key`, but also `monitor_key`
    LIKELY = enum.auto()  # `slack_token`, but also `iou_token`
    SURE = enum.auto()


def _listed(words: str) -> frozenset[str]:
    return frozenset(words.split())


_KINDS_OF_KEY = _listed("""
    api access auth secret private ssh gpg license signing encryption master account client
    subscription app application admin service consumer hmac
    anthropic aws azure cohere comet gemini google groq hf mistral openai openrouter stripe wandb
""")
# With no separators, so that `API-Key`, `apikey` and `PGPASSWORD` need no rule of their own.
_SECRET_ENDINGS = (
    *_listed("""
        password passwords passwd passphrase secret secrets credential credentials authorization
        cookie cookies apikeys accesskeys apitoken apitokens accesstoken accesstokens authtoken
        authtokens authentication hftoken hubtoken
    """),
    *(f"{kind}key" for kind in _KINDS_OF_KEY),
)
_SHORT_SECRET_WORDS = _listed("auth oauth jwt bearer creds")
# As in `password_file`.
_ABOUT_A_SECRET = _listed("""
    file files path dir folder name names id ids arn env var url uri endpoint host server user type
    kind mode method scheme algorithm provider backend policy format prefix field domain error
    exception warning source py audience realm issuer scope scopes tenant region project
    model version
""")
# What makes `token` or `pass` a term of the trade.
_HARMLESS_KINDS = _listed("""
    bos eos pad unk sep cls mask eod eot eol eoi boi sos start end stop begin special class blank
    image img video audio vision text prefix suffix middle delimiter placeholder initializer lang
    language next last first per input output label prompt task trigger register pool weight yes
    max min num total object forward backward second single one two multi high low band
""")
# Keys that look generated, and open nothing.
_HARMLESS_KEYS = _listed("metric sort cache idempotency partition foreign object public")
_NEGATIONS = _listed("no disable skip")  # as in the flag `--no-auth`
_WORD = r"[A-Z]+(?![a-z]) | [A-Z]?[a-z]+"


def suspicion_of(name: str, also: KeyTest | None = None) -> Suspicion:
    """`also` tells further secret names, which it knows as keys and not as options."""
    name = name[-LONGEST_NAME:]
    if also is not None and any(map(also, _as_keys(name))):
        return Suspicion.SURE
    return _judge(name)


def _as_keys(option: str) -> set[str]:
    bare = option.lstrip("-+~")
    return {bare, bare.replace("-", "_"), bare.rpartition(".")[2]}


@functools.lru_cache(maxsize=4096)
def _judge(name: str) -> Suspicion:
    if name == "--key":
        return Suspicion.SURE
    words = ["", "", *(word.lower() for word in compiled(_WORD).findall(name))]
    if words[-1] == "value":
        words.pop()
    last = words[-1]
    before_last = words[-2]
    if before_last in _NEGATIONS:
        return Suspicion.NONE
    if _ends_in_a_secret(words):
        return Suspicion.SURE
    if any(_ends_in_a_secret(words[:end]) for end in range(1, len(words))):
        return Suspicion.POSSIBLE if last in _ABOUT_A_SECRET else Suspicion.LIKELY
    if last in ("key", "keys") and before_last in _HARMLESS_KEYS:
        return Suspicion.NONE
    if last.endswith("token") or last in ("pass", "pwd", "pw"):
        return Suspicion.POSSIBLE if before_last in _HARMLESS_KINDS else Suspicion.LIKELY
    if last in ("key", "pat", "signature") or before_last == "token":
        return Suspicion.POSSIBLE
    if {before_last, last} & {"keys", "tokens"}:
        return Suspicion.POSSIBLE
    return Suspicion.NONE


def _ends_in_a_secret(words: list[str]) -> bool:
    return words[-1] in _SHORT_SECRET_WORDS or "".join(words).endswith(_SECRET_ENDINGS)

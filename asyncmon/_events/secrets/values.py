"""Whether a value bears out the suspicion that its name raises."""

from asyncmon._events.secrets.names import Suspicion, suspicion_of
from asyncmon._events.secrets.spans import compiled

GLANCE = 200  # so many characters of a value decide

_UNSET = r"(?i) true | false | none | null | \?\?\? | \** | %s | \[redacted\] | \$?\{[\w.]*\}"
_HARMLESS = r"""
    -?\d{0,5} (?:\.\d+)? (?:e-?\d+)?    # a small number
  | [\w./~-]+ \. (?:ya?ml|jsonl?|toml|txt|csv|py|pth?)
  | <\S*> | \[[A-Z_\d]+\] | \W+         # a token of a vocabulary
"""
_KEY_CHARACTERS = r"(?a) [\w+/=.~:-]{16,}"
_CHANGE_OF_CLASS = r"[a-z](?=[A-Z\d]) | [A-Z](?=\d) | \d(?=[A-Za-z])"


def is_secret(name: str, value: object, section: str = "") -> bool:
    """Whether this value is a secret under this name. `key` in the section `api` is `api.key`."""
    if section and confirms(suspicion_of(f"{section}.{name}"), value):
        return True
    if section and _is_suspect(section) and confirms(Suspicion.POSSIBLE, value):
        return True
    return confirms(suspicion_of(name), value)


def _is_suspect(section: str) -> bool:
    return any(map(_may_hold_secrets, section.split(".")))


def _may_hold_secrets(name: str) -> bool:
    """As `db_pass` and `deploy_key` may, unlike `token_classification`."""
    suspicion = suspicion_of(name)
    if suspicion is Suspicion.POSSIBLE:
        return name.lower().endswith(("key", "keys", "tokens", "pat"))
    return suspicion is not Suspicion.NONE


def confirms(suspicion: Suspicion, value: object) -> bool:
    if suspicion is Suspicion.NONE or value is None or isinstance(value, bool):
        return False
    if isinstance(value, dict):  # under a weaker name, each of its values is judged alone
        is_sure = suspicion is Suspicion.SURE
        return is_sure and any(confirms(suspicion, item) for item in value.values())
    if isinstance(value, list):
        return any(confirms(suspicion, item) for item in value)
    text = as_text(value)[:GLANCE]
    if compiled(_UNSET).fullmatch(text):
        return False
    if suspicion is Suspicion.POSSIBLE:
        return looks_random(text)
    if suspicion is Suspicion.LIKELY:
        return not compiled(_HARMLESS).fullmatch(text)
    return True


def as_text(value: object) -> str:
    try:
        return str(value)
    except ValueError:  # Python refuses to print an int that is very large
        return type(value).__name__


def looks_random(text: str) -> bool:
    """Unlike words, a generated key keeps changing between digits, small and capital letters."""
    if not compiled(_KEY_CHARACTERS).fullmatch(text):
        return False
    changes = len(compiled(_CHANGE_OF_CLASS).findall(text))
    return changes >= max(4, len(text) / 6)

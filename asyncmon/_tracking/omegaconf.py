"""Hydra's config objects as plain data.

A reference to another setting is resolved. A resolver, such as `${oc.env:NAME}`, is never called:
it may fetch a secret, or draw a number that the program would have drawn. So references are
resolved in a copy in which those values and the secrets are missing, and what cannot be resolved
there is stored as it was written.
"""

import os
import re
import sys
from typing import Any

from asyncmon._events import secrets

SafeCopies = dict[int, tuple[Any, Any]]  # by a whole config's id: that config, and its copy

_MISSING = "???"
_CALLS_RESOLVER = re.compile(r"\$\{[^:{]*+:|\}[^:{}]*+:[^{}]*+\}")
_ENVIRONMENT_VARIABLE = re.compile(r"\$\{(?:oc\.)?env:\s*(\w+)")


def is_omegaconf(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("omegaconf"), "Container", ()))


def plain_omegaconf(config: Any, copies: SafeCopies) -> Any:
    """It as dicts and lists. Give all parts of a config the same `copies`, to copy it once."""
    written = sys.modules["omegaconf"].OmegaConf.to_container(config, resolve=False)
    try:
        return _resolved(written, _safe_copy(config, copies))
    except Exception:  # such as a version of OmegaConf whose nodes are made differently
        return written


def _safe_copy(config: Any, copies: SafeCopies) -> Any:
    """This part, in a copy of the whole that it may refer to. No public call leads there."""
    parent = config._get_parent()  # noqa: SLF001
    if parent is not None:
        return _safe_copy(parent, copies)[config._key()]  # noqa: SLF001
    if id(config) not in copies:
        omegaconf = sys.modules["omegaconf"].OmegaConf
        whole = _made_safe("", omegaconf.to_container(config, resolve=False), "")
        copies[id(config)] = config, omegaconf.create(whole, flags={"allow_objects": True})
    _, copy = copies[id(config)]
    return copy


def _made_safe(name: str, value: Any, section: str) -> Any:
    """The value, with its secrets and its calls of resolvers marked as missing."""
    if isinstance(value, dict):
        inner = f"{section}.{name}"
        return {key: _made_safe(str(key), item, inner) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_made_safe(name, item, section) for item in value]
    if secrets.is_on() and secrets.is_secret(name, value, section):
        variables = _ENVIRONMENT_VARIABLE.findall(str(value))
        from_environment = [os.environ.get(variable) for variable in variables]
        secrets.remember(from_environment or value, lasting=True)
        return _MISSING
    if isinstance(value, str) and _CALLS_RESOLVER.search(value):
        return _MISSING
    return value


def _resolved(written: Any, copy: Any) -> Any:
    if isinstance(written, dict):
        return {key: _resolved_item(item, copy, key) for key, item in written.items()}
    if isinstance(written, list | tuple):
        return [_resolved_item(item, copy, index) for index, item in enumerate(written)]
    return written


def _resolved_item(written: Any, parent: Any, key: object) -> Any:
    if isinstance(written, dict | list | tuple):
        return _resolved(written, parent[key])
    omegaconf = sys.modules["omegaconf"]
    try:
        value = parent[key]
        if is_omegaconf(value):
            return omegaconf.OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
    except omegaconf.errors.OmegaConfBaseException:
        return written
    return value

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

_MISSING = "???"
_CALLS_RESOLVER = re.compile(r"\$\{[^:{]*+:|\}[^:{}]*+:[^{}]*+\}")
_ENVIRONMENT_VARIABLE = re.compile(r"\$\{(?:oc\.)?env:\s*(\w+)")


def is_omegaconf(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("omegaconf"), "Container", ()))


def plain_omegaconf(config: Any) -> Any:
    written = sys.modules["omegaconf"].OmegaConf.to_container(config, resolve=False)
    try:
        return _resolved(written, _safe_copy(config))
    except Exception:  # such as a version of OmegaConf whose nodes are made differently
        return written


def _safe_copy(config: Any) -> Any:
    """A part of a config may refer to the whole, to which no public call leads."""
    parent = config._get_parent()  # noqa: SLF001
    if parent is not None:
        return _safe_copy(parent)[config._key()]  # noqa: SLF001
    omegaconf = sys.modules["omegaconf"].OmegaConf
    whole = omegaconf.to_container(config, resolve=False)
    return omegaconf.create(_made_safe("", whole), flags={"allow_objects": True})


def _made_safe(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _made_safe(str(key), item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_made_safe(name, item) for item in value]
    if secrets.is_on() and secrets.is_secret(name, value):
        variables = _ENVIRONMENT_VARIABLE.findall(str(value))
        secrets.remember([os.environ.get(key) for key in variables] or value, lasting=True)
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

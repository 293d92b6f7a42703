"""A URL as the TARGET, and the requests to send it."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from asyncmon.bench import HttpTarget, OpenAITarget, RandomPrompt, read_prompts
from asyncmon.bench._callers.workload import Input
from asyncmon.cli._bench.options import RunOptions
from asyncmon.cli._errors import CommandError

LLM_OPTIONS = (
    *("model", "input_len", "output_len", "prefix_len"),
    *("prompts", "max_tokens", "prefix_cache"),
)
_MOST_OPEN_FILES = 10_240  # macOS refuses more, and a run has at most 10,000 calls in flight.
_LIMIT_FIELDS = {"max_tokens", "max_completion_tokens"}
_LENGTH_FIELDS = {*_LIMIT_FIELDS, "min_tokens", "ignore_eos"}
_OPENAI = "https://api.openai.com"
_USUAL_PORTS = {"http": 80, "https": 443}


def is_url(target: str) -> bool:
    return target.lower().startswith(("http://", "https://"))


def load_target(url: str, run: RunOptions) -> tuple[HttpTarget, list[Input]]:
    """The target, and the calls that the options stand for."""
    _allow_many_connections()
    try:
        if run.openai:
            return _openai(url, run)
        return _plain(url, run)
    except (ImportError, ValueError) as error:
        raise CommandError(str(error)) from None


def _plain(url: str, run: RunOptions) -> tuple[HttpTarget, list[Input]]:
    run.refuse(LLM_OPTIONS, "is for an LLM server; add --openai")
    headers = _headers(run)
    body = _body(run)
    if body is not None and "content-type" not in map(str.lower, headers):
        with suppress(ValueError, RecursionError):
            json.loads(body)
            headers["Content-Type"] = "application/json"
    return HttpTarget(url, method=run.method, headers=headers), [((body,), {})]


def _openai(url: str, run: RunOptions) -> tuple[HttpTarget, list[Input]]:
    run.refuse(("method",), "has no effect with --openai; drop it")
    if not run.model:
        raise CommandError("--openai needs --model NAME, as the server lists it at /v1/models")
    if run.prompts and run.input_factory:
        raise CommandError("--prompts and --input-factory both give the prompts; give only one")
    if run.output_len:
        run.refuse(("max_tokens",), "and --output-len both say how long answers are; give one")
    fields: Any = None
    with suppress(ValueError, RecursionError):
        fields = json.loads(_body(run) or "{}")
    if not isinstance(fields, dict):
        raise CommandError('with --openai, --body is a JSON object, such as {"temperature": 0}')
    if run.output_len and (limits := sorted(fields.keys() & _LIMIT_FIELDS)):
        raise CommandError(f"--output-len and --body's {limits[0]} are both a length; give one")
    if run.max_tokens:
        fields["max_tokens"] = run.max_tokens
    key = None
    if is_home_of_key(url, os.environ.get("OPENAI_BASE_URL")):
        key = os.environ.get("OPENAI_API_KEY")
    prompts: list[Any]
    if run.prompts or run.input_factory:
        run.refuse(("input_len", "prefix_len"), "is for random prompts, and not for your own")
        prompts = read_prompts(run.prompts) if run.prompts else []
        if run.output_len:
            fields = {"ignore_eos": True} | fields | {"max_tokens": run.output_len}
            prompts = [_without_length(prompt) for prompt in prompts]
    else:
        prompts = [_random_prompt(run, fields)]
    target = OpenAITarget(
        url,
        run.model,
        api_key=key,
        headers=_headers(run),
        body=fields,
        prefix_cache=run.prefix_cache,
    )
    return target, [((prompt,), {}) for prompt in prompts]


def _without_length(prompt: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in prompt.items() if name not in _LENGTH_FIELDS}


def _random_prompt(run: RunOptions, fields: dict[str, Any]) -> RandomPrompt:
    usual = RandomPrompt()
    output_len = run.output_len
    if output_len is None and not fields.keys() & _LIMIT_FIELDS:
        output_len = usual.output_len
    return RandomPrompt(run.input_len or usual.input_len, output_len, run.prefix_len or 0)


def is_home_of_key(url: str, base_url: str | None) -> bool:
    """Whether `$OPENAI_API_KEY` is meant for this URL, given `$OPENAI_BASE_URL`."""
    server = _server_of(url)
    return server is not None and server in (_server_of(_OPENAI), _server_of(base_url or ""))


def _server_of(url: str) -> tuple[str, str, int] | None:
    """The scheme, host and port. None for a bad URL, and for one with a login of its own."""
    try:
        parts = urlsplit(url)
        if parts.hostname and parts.username is None:
            return parts.scheme, parts.hostname, parts.port or _USUAL_PORTS[parts.scheme]
    except (ValueError, KeyError):
        pass
    return None


def _headers(run: RunOptions) -> dict[str, str]:
    headers = {}
    for header in run.header or ():
        name, colon, value = header.partition(":")
        if not colon:  # It may be a key, so it is not quoted.
            raise CommandError("a --header has no colon; write it as 'Name: value'")
        headers[name.strip()] = value
    return headers


def _body(run: RunOptions) -> bytes | None:
    if run.body is None:
        return None
    if run.body.startswith("@"):
        return Path(run.body[1:]).read_bytes()
    return os.fsencode(run.body)


def _allow_many_connections() -> None:
    """Raise the limit on open files.

    The usual 1,024, or 256 on macOS, would fail calls before they reach the server.
    """
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _MOST_OPEN_FILES if hard < 0 else min(hard, _MOST_OPEN_FILES)
        if 0 <= soft < wanted:
            with suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))

"""Random prompts, lengths and the prefix cache, against a server that counts words."""

import copy
import itertools
import json
import operator
import random

import pytest

from asyncmon.bench import OpenAITarget, RandomPrompt, acompare, afind_capacity, arepeat, asweep

web = pytest.importorskip("aiohttp.web")
RawTestServer = pytest.importorskip("aiohttp.test_utils").RawTestServer
pytestmark = pytest.mark.anyio
OWN = "Explain the tides. " * 50


@pytest.fixture
def anyio_backend():
    return "asyncio"


def shared_start(one, other):
    return sum(itertools.takewhile(bool, map(operator.eq, one, other)))


class Llm:
    """A word is a token. Its cache serves the longest start that an earlier prompt had."""

    def __init__(self):
        self.template = 20
        self.tokens_a_word = 1
        self.refused = set()
        self.has_usage = True
        self.bodies = []
        self.prompts = []

    async def handle(self, request):
        body = await request.json()
        if unknown := self.refused & body.keys():
            return web.Response(status=400, text=f"Unknown: {unknown}")
        text = body.get("prompt") or " ".join(str(turn["content"]) for turn in body["messages"])
        prompt = ["<template>"] * self.template + text.split() * self.tokens_a_word
        cached = max((shared_start(prompt, old) for old in self.prompts), default=0)
        self.bodies.append(body)
        self.prompts.append(prompt)
        tokens = body["max_tokens"] if body.get("ignore_eos") else 2
        chunks = [{"choices": [{"text": "a"}]}] * tokens
        if self.has_usage:
            usage = {"prompt_tokens": len(prompt), "completion_tokens": tokens}
            chunks.append({"usage": usage | {"prompt_tokens_details": {"cached_tokens": cached}}})
        events = [*map(json.dumps, chunks), "[DONE]"]
        return web.Response(text="".join(f"data: {event}\n\n" for event in events))


@pytest.fixture
async def llm(bench_of):
    llm = Llm()
    async with RawTestServer(llm.handle) as server:

        def bench(*prompts, path="/", **options):
            return bench_of(OpenAITarget(str(server.make_url(path)), "m", **options), *prompts)

        llm.bench = bench
        yield llm


def doubts(stats):
    return stats.warnings.keys() & {"input_len", "output_len", "prefix_cache"}


@pytest.mark.parametrize("path", ["/", "/v1/completions"])
@pytest.mark.parametrize(("template", "tokens_a_word"), [(0, 1), (20, 1), (20, 2)])
async def test_the_lengths_are_those_asked_for_by_the_servers_count(
    llm, logged, path, template, tokens_a_word
):
    llm.template = template
    llm.tokens_a_word = tokens_a_word
    bench = llm.bench(RandomPrompt(100, 5), RandomPrompt(3000, 7), path=path)
    stats = await bench.abenchmark(1, 0, 4, order="sequential")
    assert (stats.num_input_tokens, stats.num_tokens, doubts(stats)) == (6200, 24, set())
    assert stats.input_tokens_per_second == 6200 / stats.total_time_seconds
    assert logged("bench.finish")[0]["input_tokens_per_second"] == stats.input_tokens_per_second


async def test_a_server_is_probed_once_and_only_for_random_prompts(llm):
    await llm.bench("Hi").abenchmark(1, 0, 1)
    assert len(llm.bodies) == 1
    await arepeat(llm.bench(RandomPrompt(50, 2)), 3, num_iters=1, num_warmup_iters=0)
    assert len(llm.bodies) == 1 + 2 + 3


async def test_a_prompt_that_cannot_be_so_short_is_told(llm):
    stats = await llm.bench(RandomPrompt(10, 5)).abenchmark(1, 0, 3)
    assert "3 prompts had a mean of 28 tokens, not the 10" in stats.warnings["input_len"]


@pytest.mark.parametrize("refused", [{"ignore_eos"}, {"ignore_eos", "max_tokens"}])
async def test_a_server_that_refuses_a_field_does_without_and_short_answers_are_told(llm, refused):
    llm.refused = refused
    stats = await llm.bench(RandomPrompt(100, 5)).abenchmark(1, 0, 3)
    assert 5 in (llm.bodies[-1].get("max_tokens"), llm.bodies[-1].get("max_completion_tokens"))
    assert "3 answers had a mean of 2 tokens, not the 5" in stats.warnings["output_len"]
    assert doubts(stats) == {"output_len"}


async def test_a_server_that_refuses_every_request_has_them_counted_as_errors(llm):
    llm.refused = {"model"}
    stats = await llm.bench(RandomPrompt()).abenchmark(1, 0, 3, on_error="count")
    assert stats.errors_by_kind == {"HTTP400Error": 3}


async def test_without_a_count_the_lengths_are_said_to_be_unchecked(llm):
    llm.has_usage = False
    stats = await llm.bench(RandomPrompt(100, 5)).abenchmark(1, 0, 3)
    assert (stats.num_input_tokens, stats.num_cached_tokens) == (0, None)
    assert "no count of tokens for 3 prompts" in stats.warnings["input_len"]
    assert "Tokens a call" not in str(stats)


@pytest.mark.parametrize("prompt", [RandomPrompt(200, 2), OWN], ids=["random", "own"])
async def test_no_run_is_helped_by_the_cache(llm, prompt):
    def bench():
        random.seed(0)  # as at the start of each invocation of a script
        return llm.bench(prompt)

    load = {"num_iters": 7, "num_warmup_iters": 1}
    comparison = await acompare(bench(), bench(), repeats=2, **load)
    results = [
        await asweep(bench(), num_calling_threads=[1, 2], **load),
        await arepeat(bench(), 2, **load),
        await afind_capacity(bench(), 1e-9, quantile=0.5, start_rate=1000, **load),
        comparison.old,
        comparison.new,
    ]
    for run in (run for result in results for run in result.runs):
        assert run.num_cached_tokens / run.num_iters < llm.template + 2
        assert not doubts(run)


@pytest.mark.parametrize("prompt", [RandomPrompt(170, 2), OWN], ids=["random", "own"])
async def test_the_cache_helps_when_it_is_asked_to(llm, prompt):
    stats = await llm.bench(prompt, prefix_cache=True).abenchmark(1, 1, 3)
    assert (stats.num_input_tokens, stats.num_cached_tokens, doubts(stats)) == (510, 510, set())


async def test_a_shared_prefix_is_cached_and_the_rest_is_not(llm):
    stats = await llm.bench(RandomPrompt(100, 2, prefix_len=400)).abenchmark(1, 1, 3)
    assert (stats.num_input_tokens, doubts(stats)) == (1500, set())
    assert 420 <= stats.num_cached_tokens / 3 < 424


async def test_help_that_could_not_be_kept_out_is_told(llm):
    llm.template = 500
    stats = await llm.bench("Hi").abenchmark(1, 1, 3)
    assert "a mean of 500 tokens" in stats.warnings["prefix_cache"]


async def test_the_mark_leads_whatever_comes_first_and_leaves_the_input_alone(llm):
    system = {"role": "system", "content": [{"type": "text", "text": "Be brief."}]}
    user = {"role": "user", "content": "Hi"}
    prompt = {"messages": [system, user], "tools": [{"function": {"name": "f"}}]}
    before = copy.deepcopy(prompt)
    await llm.bench(prompt).abenchmark(1, 0, 1)
    [body] = llm.bodies
    mark = body["tools"][0]["function"]["description"]
    parts = [{"type": "text", "text": mark}, *system["content"]]
    assert (body["messages"], prompt) == ([{"role": "system", "content": parts}, user], before)


async def test_a_comparison_tells_of_unequal_work(llm):
    load = {"repeats": 2, "num_iters": 2, "num_warmup_iters": 1}
    cold = llm.bench(OWN)
    assert "lengths" not in (await acompare(cold, cold, **load)).warnings
    warm = llm.bench(OWN, prefix_cache=True)
    assert (
        "no cache served in old, and 0" in (await acompare(cold, warm, **load)).warnings["lengths"]
    )


@pytest.mark.parametrize("lengths", [(0, 1), (1, 0), (1, 1, -1), ("8", 1), (10**9, 1)])
def test_a_bad_length_is_named(lengths):
    with pytest.raises((ValueError, TypeError), match="_len"):
        RandomPrompt(*lengths)

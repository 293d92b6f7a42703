"""Benchmark a model or a server under load, and profile threads that work in lockstep."""

from asyncmon.bench._benchmark import ThroughputBenchmark
from asyncmon.bench._config import BenchmarkConfig
from asyncmon.bench._lockstep import ProfilerEventHandler, astart_threads, profile, start_threads
from asyncmon.bench._questions.capacity import afind_capacity, find_capacity
from asyncmon.bench._questions.compare import acompare, compare
from asyncmon.bench._questions.sweep import arepeat, asweep, repeat, sweep
from asyncmon.bench._results import Capacity, Comparison, Repeats, Sweep, load
from asyncmon.bench._servers.http import HttpTarget
from asyncmon.bench._servers.openai import OpenAITarget
from asyncmon.bench._servers.prompts import read_prompts
from asyncmon.bench._servers.synthetic import RandomPrompt
from asyncmon.bench._shapes import bursts, ramp
from asyncmon.bench._stats import ExecutionStats

BenchmarkExecutionStats = ExecutionStats

__all__ = [
    "BenchmarkConfig",
    "BenchmarkExecutionStats",
    "Capacity",
    "Comparison",
    "ExecutionStats",
    "HttpTarget",
    "OpenAITarget",
    "ProfilerEventHandler",
    "RandomPrompt",
    "Repeats",
    "Sweep",
    "ThroughputBenchmark",
    "acompare",
    "afind_capacity",
    "arepeat",
    "astart_threads",
    "asweep",
    "bursts",
    "compare",
    "find_capacity",
    "load",
    "profile",
    "ramp",
    "read_prompts",
    "repeat",
    "start_threads",
    "sweep",
]

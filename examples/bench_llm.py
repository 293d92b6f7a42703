"""Find how many requests a second an LLM server can take, under objectives on TTFT and TPOT.

    python examples/bench_llm.py http://localhost:8000 --model NAME --ttft 0.5 --tpot 0.05

Without a URL it starts the stand-in server beside it, which runs 16 streams at full speed, and
takes about a minute. Needs asyncmon's 'http' extra.
"""

import argparse
import contextlib
import os

import bench_llm_server

import asyncmon as mon
from asyncmon.bench import OpenAITarget, RandomPrompt, ThroughputBenchmark, find_capacity


def show_progress(event: mon.Event) -> None:
    run = event.data
    if run["offered_rate"] and run["ttft_p99"]:
        times = f"TTFT p99 {run['ttft_p99']:.3f} s, TPOT p99 {run['tpot_p99'] or 0:.4f} s"
        print(f"{run['offered_rate']:7.2f} a second: {times}", flush=True)


def main(given: argparse.Namespace, url: str, key: str | None = None) -> None:
    bench = ThroughputBenchmark(OpenAITarget(url, given.model, api_key=key))
    bench.add_input(RandomPrompt(given.input_len, given.output_len))
    with mon.register_event_handler(show_progress, match="bench.finish"):
        capacity = find_capacity(
            bench,
            objectives={"ttft": given.ttft, "tpot": given.tpot},
            quantile=given.quantile,
            tolerance=0.15,
            num_calling_threads=None,  # Requests arrive whether or not the earlier ones are done.
            num_warmup_iters=1,
            timeout=60,
            on_error="count",
        )
    print(capacity)
    if given.save:
        capacity.save(given.save)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("url", nargs="?")
    parser.add_argument("--model", default="stand-in")
    parser.add_argument("--send-key", action="store_true", help="send $OPENAI_API_KEY to the URL")
    parser.add_argument("--input-len", type=int, default=256, help="tokens in each prompt")
    parser.add_argument("--output-len", type=int, default=20, help="tokens in each answer")
    parser.add_argument("--ttft", type=float, default=0.2, help="the objective, in seconds")
    parser.add_argument("--tpot", type=float, default=0.02, help="the objective, in seconds")
    parser.add_argument("--quantile", type=float, default=0.9, help="the share that must meet both")
    parser.add_argument("--save", help="a file for the result, which `asyncmon report` draws")
    arguments = parser.parse_args()
    api_key = os.environ["OPENAI_API_KEY"] if arguments.send_key else None
    stand_in = bench_llm_server.running("--batch", "16")
    with contextlib.nullcontext(arguments.url) if arguments.url else stand_in as address:
        main(arguments, address, api_key)

"""Benchmark a pretrained sentence encoder, and check the throughput against torch's own tool.

Needs torch and transformers. The first run downloads the model (90 MB) from Hugging Face.
"""

import os
import statistics

# One intra-op thread on both sides. `torch.set_num_threads` does not reach torch's own callers.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["MKL_NUM_THREADS"] = "1"

import torch
from transformers import AutoModel, AutoTokenizer

from asyncmon.bench import ThroughputBenchmark

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "The ferry to the island does not run when the wind is from the west.",
    "How do I reset the password on my router?",
    "Add the flour a little at a time, and stir until the dough is smooth.",
    "Interest rates were left unchanged for the third month in a row.",
    "Bees tell each other where the flowers are by dancing.",
    "My order arrived two weeks late, and one of the plates was broken.",
    "The library opens at nine on weekdays and at ten on Saturdays.",
    "Which train should I take from the airport to the old town?",
]
ROUNDS, CALLS = 9, 60


class Encoder(torch.nn.Module):
    """A sentence's embedding: the mean of its tokens', scaled to unit length."""

    def __init__(self) -> None:
        super().__init__()
        self.transformer = AutoModel.from_pretrained(MODEL)

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        tokens = self.transformer(input_ids=input_ids).last_hidden_state
        return torch.nn.functional.normalize(tokens.mean(dim=1))


def main() -> None:
    tokenizer, encoder = AutoTokenizer.from_pretrained(MODEL), Encoder().eval()
    bench = ThroughputBenchmark(encoder, name="all-MiniLM-L6-v2")
    peer = torch.utils.ThroughputBenchmark(encoder)
    for sentence in SENTENCES:
        input_ids = tokenizer(sentence, return_tensors="pt").input_ids
        bench.add_input(input_ids)
        peer.add_input(input_ids)

    with torch.no_grad():
        print(bench.benchmark(num_iters=500), end="\n\n")
        # Short turns, so that a change in the machine's speed reaches both alike.
        rounds = [
            (
                bench.benchmark(num_iters=CALLS, seed=seed).iters_per_second,
                peer.benchmark(num_iters=CALLS).iters_per_second,
            )
            for seed in range(ROUNDS)
        ]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print(f"One caller, the median of {ROUNDS} runs:")
    print(f"asyncmon {ours:.1f} sentences a second, torch {theirs:.1f}: {ours / theirs:.3f}x")


if __name__ == "__main__":
    main()

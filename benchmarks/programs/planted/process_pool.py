"""One spawned process does all the work of a pool."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor


def score(seed):
    return sum(number * seed % 7 for number in range(400_000))  # planted: computing


if __name__ == "__main__":
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(sum(pool.map(score, range(120))))

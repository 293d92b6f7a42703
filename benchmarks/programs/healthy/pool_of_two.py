"""A pool with a process for each of two cores."""

import multiprocessing


def score(seed):
    return sum(number * seed % 7 for number in range(400_000))


if __name__ == "__main__":
    with multiprocessing.Pool(2) as pool:
        print(sum(pool.map(score, range(240))))

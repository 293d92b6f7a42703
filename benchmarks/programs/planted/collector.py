"""Millions of small objects stay alive, and the collector goes through them."""


def index(count):
    rows = []
    for number in range(count):
        rows.append([{"id": [number]}, [number]])  # planted: gc
    return rows


print(len(index(2_500_000)))

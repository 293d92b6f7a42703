"""The time goes to an operator, and not to a call."""

import numpy as np


def project(rows, weights):
    return rows @ weights  # planted: computing


def check(rows):
    return sum(value > 0 for value in rows[0].tolist() * 20)


rows = np.ones((600, 600))
for _ in range(400):
    check(project(rows, rows))

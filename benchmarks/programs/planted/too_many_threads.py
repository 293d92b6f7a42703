"""Eight threads for each core compute at once."""

import hashlib
import os
import threading


def stretch():
    for _ in range(20):
        hashlib.pbkdf2_hmac("sha256", b"word", b"salt", 100_000)  # planted: cpu_starved


threads = [threading.Thread(target=stretch) for _ in range(8 * len(os.sched_getaffinity(0)))]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()

"""A consumer waits for a thread that decodes slowly."""

import queue
import threading
import time
import zlib


def produce(frames):
    data = bytes(range(256)) * 20_000
    for _ in range(120):
        frames.put(zlib.compress(data, 9))  # planted: computing
    frames.put(None)


def report():
    while True:
        time.sleep(0.2)


frames = queue.Queue(8)
threading.Thread(target=report, daemon=True).start()
threading.Thread(target=produce, args=[frames]).start()
while frames.get() is not None:
    time.sleep(0.002)

"""The main thread needs a lock, which a refresher holds while it computes."""

import hashlib
import threading
import time

lock = threading.Lock()


def refresh():
    while True:
        with lock:
            hashlib.pbkdf2_hmac("sha256", b"cache", b"salt", 300_000)  # planted: computing
        time.sleep(0.002)


def look_up():
    with lock:
        return 1


threading.Thread(target=refresh, daemon=True).start()
end = time.monotonic() + 3
while time.monotonic() < end:
    look_up()
    time.sleep(0.003)

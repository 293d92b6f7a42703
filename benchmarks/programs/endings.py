"""Ways to die, to hang, and to seem to. None of them knows of asyncmon.

    python endings.py WAY

Under torchrun, all ranks take 20 steps, and then rank 2 goes that way. In each way that is a
trouble, the line to name is marked with the code of its finding.
"""

import asyncio
import concurrent.futures
import ctypes
import datetime
import http.server
import mmap
import multiprocessing
import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import types
import urllib.request

ODD_RANK = 2
FOR_EVER = 3600
POLL = "import time\nwhile True: time.sleep(0.3)"


def silent_server():
    """A connection on which nothing comes."""
    return socket.socketpair()


def serve_metrics():
    server = http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)
    thread = threading.Thread(target=server.serve_forever, daemon=True)
    thread.start()
    return thread


def python(code):
    return [sys.executable, "-I", "-S", "-c", code]


# Deaths


def exception():
    return {}["missing"]  # failed


def segfault():
    ctypes.string_at(0)  # crashed


def segfault_in_thread():
    def decode():
        ctypes.string_at(0)  # crashed

    thread = threading.Thread(target=decode)
    thread.start()
    thread.join()


def abort():
    os.abort()  # crashed


def bus_error():
    with tempfile.TemporaryFile() as file:
        file.truncate(2**16)
        shard = mmap.mmap(file.fileno(), 0)
        file.truncate(0)
        return shard[5000]  # crashed


def read_sample(index):
    if index == 3:
        ctypes.string_at(0)  # crashed
    return index


def segfault_in_loader():
    from torch.utils.data import DataLoader, Dataset

    class Samples(Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return read_sample(index)

    list(DataLoader(Samples(), num_workers=1))


def killed():
    threading.Timer(3.5, os.kill, (os.getpid(), signal.SIGKILL)).start()
    cache = []
    while True:
        cache.append(os.urandom(2**20))  # unfinished


# Hangs


def deadlock_of_threads():
    accounts = threading.Lock()
    ledger = threading.Lock()
    both_hold_one = threading.Barrier(2)

    def audit():
        with ledger:
            both_hold_one.wait()
            with accounts:
                pass

    threading.Thread(target=audit, daemon=True).start()
    with accounts:
        both_hold_one.wait()
        with ledger:  # hang
            pass


def deadlock_of_tasks():
    async def transfer(first, second):
        async with first:
            await asyncio.sleep(0.01)
            async with second:  # hang
                pass

    async def main():
        left = asyncio.Lock()
        right = asyncio.Lock()
        await asyncio.gather(transfer(left, right), transfer(right, left))

    asyncio.run(main())


def dead_producer():
    async def produce(batches):
        await batches.put({}["missing"])  # hang

    async def main():
        batches = asyncio.Queue()
        producer = asyncio.create_task(produce(batches))
        await batches.get()
        await producer

    asyncio.run(main())


def dead_thread():
    def prefetch(batches):
        batches.put(1 / 0)  # hang

    batches = queue.Queue()
    threading.Thread(target=prefetch, args=(batches,)).start()
    batches.get()


def unfilled_queue():
    async def heartbeat():
        while True:
            await asyncio.sleep(0.2)

    async def main():
        beating = asyncio.create_task(heartbeat())
        await asyncio.Queue().get()  # hang
        beating.cancel()

    asyncio.run(main())


def stuck_read():
    ours, theirs = silent_server()
    with ours, theirs:
        ours.recv(1)  # hang


def stuck_holder():
    async def call(limit, reader):
        async with limit:
            await reader.readline()  # hang

    async def main():
        ours, theirs = silent_server()
        reader, writer = await asyncio.open_connection(sock=ours)
        limit = asyncio.Semaphore(1)
        with theirs:
            await asyncio.gather(*(call(limit, reader) for _ in range(30)))
        writer.close()

    asyncio.run(main())


def fetch_sample(index):
    if index == 3:
        time.sleep(FOR_EVER)  # hang
    return index


def stuck_loader():
    from torch.utils.data import DataLoader, Dataset

    class Samples(Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return fetch_sample(index)

    list(DataLoader(Samples(), num_workers=2))


def convert(index):
    if index == 3:
        ctypes.string_at(0)  # hang
    return index


def crash_in_pool():
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(convert, range(8))


def pool_in_pool():
    def outer(pool):
        return pool.submit(int).result()  # hang

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(outer, pool).result()


def killed_in_pool():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply(signal.raise_signal, [signal.SIGKILL])  # hang


def stuck_read_beside_a_port_and_a_helper():
    serve_metrics()
    subprocess.Popen("while true; do sleep 1; done", shell=True)
    ours, theirs = silent_server()
    with ours, theirs:
        ours.recv(1)  # hang


def stuck_thread_beside_a_port():
    def fetch(connection):
        connection.recv(1)  # hang

    serve_metrics()
    ours, theirs = silent_server()
    thread = threading.Thread(target=fetch, args=(ours,), daemon=True)
    thread.start()
    with theirs:
        thread.join()


def unnotified_condition(timeout=None):
    ready = threading.Condition()
    with ready:
        while not ready.wait(timeout):  # hang
            pass


def unset_event(timeout=None):
    async def main():
        stop = asyncio.Event()
        while not stop.is_set():
            await asyncio.wait_for(stop.wait(), timeout)  # hang

    asyncio.run(main())


def stuck_request_beside_a_port():
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        opener.open(f"http://127.0.0.1:{deaf.getsockname()[1]}")  # hang


def stuck_subprocess():
    subprocess.run(python("import os; os.read(os.pipe()[0], 1)"))  # hang


def dead_thread_beside_a_server():
    def prefetch(batches):
        batches.put(1 / 0)  # hang

    def serve(listener):
        listener.accept()

    batches = queue.Queue()
    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=serve, args=(listener,), daemon=True).start()
    threading.Thread(target=prefetch, args=(batches,)).start()
    batches.get()


def unread_queue():
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=results.put, args=(bytes(2**20),))
    child.start()
    child.join()  # hang


# No trouble


def slow_subprocess():
    subprocess.run(python(POLL))


def idle_server_in_a_subprocess():
    subprocess.run(python("import socket; socket.create_server(('127.0.0.1', 0)).accept()"))


def idle_launcher_that_reads_output():
    code = "import socket; socket.create_server(('127.0.0.1', 0)).accept()"
    subprocess.Popen(python(code), stdout=subprocess.PIPE).stdout.readline()


def idle_server_with_a_worker():
    serve_metrics()
    context = multiprocessing.get_context("fork")
    jobs = context.Queue()
    context.Process(target=jobs.get, daemon=True).start()
    context.Queue().get()


def idle_server_beside_a_reader():
    def tail(connection):
        connection.recv(1)

    ours, theirs = silent_server()
    threading.Thread(target=tail, args=(ours,), daemon=True).start()
    with theirs:
        serve_metrics().join()


def idle_unix_server():
    async def main(folder):
        await asyncio.start_unix_server(print, f"{folder}/socket")
        await asyncio.Event().wait()

    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(folder))


def idle_brokers_client():
    ours, theirs = silent_server()
    redis = types.SimpleNamespace(blpop=ours.recv)
    with theirs:
        redis.blpop(1)


def idle_poller_with_a_named_pause(timeout=FOR_EVER):
    stop = threading.Event()
    while not stop.is_set():
        stop.wait(timeout)


def idle_polling_task():
    unset_event(FOR_EVER)


def idle_task_that_polls_a_condition():
    async def main():
        async with (condition := asyncio.Condition()):
            while True:
                await asyncio.wait_for(condition.wait_for(lambda: False), FOR_EVER)

    asyncio.run(main())


def idle_poller():
    stop = threading.Event()
    while not stop.wait(FOR_EVER):
        pass


def idle_consumer_of_a_slow_producer():
    async def pause():
        await asyncio.sleep(FOR_EVER)

    async def produce(jobs):
        while True:
            await pause()
            await jobs.put(1)

    async def main():
        jobs = asyncio.Queue()
        producer = asyncio.create_task(produce(jobs))
        await jobs.get()
        producer.cancel()

    asyncio.run(main())


def idle_udp_server():
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        server.recv(1)


def idle_udp_server_beside_a_port():
    serve_metrics()
    idle_udp_server()


def long_evaluation():
    ends = time.monotonic() + FOR_EVER
    while time.monotonic() < ends:
        sum(range(10_000))


def slow_download():
    ours, theirs = silent_server()
    drip = "import os, time\nwhile True: time.sleep(0.7); os.write(1, b'x')"
    sender = python(drip)
    os.posix_spawn(sender[0], sender, {}, file_actions=[(os.POSIX_SPAWN_DUP2, theirs.fileno(), 1)])
    while ours.recv(2**16):
        pass


def idle_server():
    async def main():
        jobs = asyncio.Queue()
        consumer = asyncio.create_task(jobs.get())
        async with await asyncio.start_server(jobs.put, "127.0.0.1"):
            await consumer

    asyncio.run(main())


def idle_threaded_server():
    handler = http.server.BaseHTTPRequestHandler
    http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler).serve_forever()


def main(way):
    rank = int(os.environ.get("RANK", ODD_RANK))
    if "RANK" not in os.environ:
        print("ready", flush=True)
        way()
        return
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(40):
        if step == 10 and (seconds := os.environ.get("COLLECTIVES_TIME_OUT")):  # once all run
            dist.group.WORLD.set_timeout(datetime.timedelta(seconds=int(seconds)))
        if step == 20 and rank == ODD_RANK:
            print("ready", flush=True)
            way()
        optimizer.zero_grad()
        model(torch.ones(4, 8)).sum().backward()
        optimizer.step()


if __name__ == "__main__":
    main(globals()[sys.argv[1]])

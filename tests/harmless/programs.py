"""Small programs that know nothing of asyncmon. The usual modules are imported for them."""

import signal
from typing import NamedTuple


class Program(NamedTuple):
    source: str
    prints: str
    exit_code: int = 0
    status: str = "ok"
    """Of its run."""
    first: str = ""
    """A line that runs before `track` is entered."""
    needs: str = ""
    """A package, without which it is skipped."""


KILLED = {"exit_code": -signal.SIGTERM, "status": "terminated"}
INTERRUPTED = {"exit_code": -signal.SIGINT, "status": "cancelled"}
PATCH_ALL = "import gevent.monkey; gevent.monkey.patch_all()"

POOLS = """
    if __name__ == "__main__":
        for epoch in range({epochs}):
            with multiprocessing.get_context("{method}").Pool(2, maxtasksperchild=1) as pool:
                total = sum(pool.map(abs, range(4), chunksize=2))
        time.sleep(0.3)
        print(total)
"""

GREENLETS = """
    {patch}
    import gevent
    def count(number):
        time.sleep(0.4)
        return number
    jobs = gevent.joinall([gevent.spawn(count, number) for number in range(50)])
    thread = threading.Thread(target=time.sleep, args=[1.2])
    thread.start()
    thread.join()
    print(sum(job.value for job in jobs), flush=True)
    {then}
"""

COMPUTE = "[sum(range(1000)) for _ in range(20_000)]"
SIGTERM = "os.kill(os.getpid(), signal.SIGTERM); time.sleep(60)"

PROGRAMS = {
    # Ordinary ends
    "an exit code": Program("\nprint('bye'); sys.exit(3)", "bye", 3, "failed"),
    "an exception": Program("\nprint('before'); {}['key']", "before", 1, "failed"),
    "os._exit": Program("\nprint('bye', flush=True); print('unflushed'); os._exit(0)", "bye"),
    "os._exit from a thread": Program(
        """
        threading.Timer(0.1, os._exit, [3]).start()
        time.sleep(60)
        """,
        prints="",
        exit_code=3,
        status="failed",
    ),
    "raises SystemExit itself": Program("\nraise SystemExit('why')", "", 1, "failed"),
    "catches its own exit, and changes the code": Program(
        """
        try:
            sys.exit(3)
        except SystemExit as leaving:
            print(leaving.code)
            leaving.code = 0
            raise
        """,
        prints="3",
    ),
    # Signals
    "faulthandler passes SIGTERM on": Program(
        f"""
        import faulthandler
        faulthandler.register(signal.SIGTERM, os.open(os.devnull, os.O_WRONLY), chain=True)
        {SIGTERM}
        """,
        prints="",
        exit_code=-signal.SIGTERM,
        status="unfinished",
    ),
    "SIGTERM": Program(f"\nprint('before', flush=True); {SIGTERM}", "before", **KILLED),
    "SIGHUP": Program(
        """
        os.kill(os.getpid(), signal.SIGHUP)
        time.sleep(60)
        """,
        prints="",
        exit_code=-signal.SIGHUP,
        status="terminated",
    ),
    "SIGTERM runs no finally and flushes no file": Program(
        f"""
        file = open("buffered.txt", "w")
        file.write("never written")
        try:
            {SIGTERM}
        finally:
            print("finally", flush=True)
        """,
        prints="",
        **KILLED,
    ),
    "ignores SIGHUP, as under nohup": Program(
        """
        os.kill(os.getpid(), signal.SIGHUP)
        time.sleep(0.3)
        print(signal.getsignal(signal.SIGHUP).name)
        """,
        prints="SIG_IGN",
        first="import signal; signal.signal(signal.SIGHUP, signal.SIG_IGN)",
    ),
    "chains to the handler before its own": Program(
        f"""
        def save(number, frame):
            print("saved", flush=True)
            if callable(before):
                before(number, frame)
            else:
                signal.signal(number, signal.SIG_DFL)
                os.kill(os.getpid(), number)
        before = signal.signal(signal.SIGTERM, save)
        {SIGTERM}
        """,
        prints="saved",
        **KILLED,
    ),
    "sets a handler only over the default": Program(
        """
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, lambda *_: print("saved", end=" "))
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.3)
        print("and went on")
        """,
        prints="saved and went on",
    ),
    "blocks SIGTERM while it saves": Program(
        """
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(1)
        with open("checkpoint", "w") as file:
            file.write("whole")
        print("saved", flush=True)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        time.sleep(60)
        """,
        prints="saved",
        **KILLED,
    ),
    "waits for a signal with sigwait": Program(
        """
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGTERM])
        for number in (signal.SIGUSR1, signal.SIGTERM):
            os.kill(os.getpid(), number)
            time.sleep(0.2)
            print(signal.sigwait([number]).name, end=" ")
        """,
        prints="SIGUSR1 SIGTERM",
    ),
    "handles SIGTERM on its event loop, and then no more": Program(
        f"""
        async def main():
            stop = asyncio.Event()
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
            os.kill(os.getpid(), signal.SIGTERM)
            await stop.wait()
            print("stopped", flush=True)
        asyncio.run(main())
        {SIGTERM}
        """,
        prints="stopped",
        **KILLED,
    ),
    "has a wake-up descriptor of its own": Program(
        """
        reading, writing = os.pipe2(os.O_NONBLOCK)
        print(signal.set_wakeup_fd(writing), end=" ")
        signal.signal(signal.SIGUSR1, lambda *_: None)
        signal.raise_signal(signal.SIGUSR1)
        print(os.read(reading, 10) == bytes([signal.SIGUSR1]))
        """,
        prints="-1 True",
    ),
    "dumps its stack on SIGTERM with faulthandler": Program(
        """
        import faulthandler
        with open(os.devnull, "w") as nowhere:
            faulthandler.register(signal.SIGTERM, nowhere)
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.3)
            print(faulthandler.unregister(signal.SIGTERM))
        """,
        prints="True",
    ),
    "imitates a signal that has no handler": Program(
        """
        import _thread
        _thread.interrupt_main(signal.SIGTERM)
        time.sleep(0.2)
        print("went on")
        """,
        prints="went on",
    ),
    "gives a bad handler": Program("\nsignal.signal(signal.SIGTERM, 'bad')", "", 1, "failed"),
    # Children
    "pools that fork": Program(POOLS.format(method="fork", epochs=10), "6"),
    "pools that spawn": Program(POOLS.format(method="spawn", epochs=2), "6"),
    "pools from a fork server": Program(POOLS.format(method="forkserver", epochs=2), "6"),
    "a spawned pool returns an object of the script's class": Program(
        """
        class Result:
            pass
        def work(number):
            return Result()
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(type(pool.apply(work, [1])) is Result)
        """,
        prints="True",
    ),
    "a worker fails": Program(
        """
        child = multiprocessing.get_context("fork").Process(target=lambda: 1 / 0)
        child.start()
        child.join()
        print(child.exitcode)
        """,
        prints="1",
    ),
    "a Python subprocess fails": Program(
        """
        source = "import sys; print(sorted(sys.flags), sys.path[0]); import no_such_module"
        done = subprocess.run([sys.executable, "-c", source], stdout=open("said", "w"))
        print(done.returncode)
        """,
        prints="1",
    ),
    "terminates children that have only just started": Program(
        """
        codes = set()
        for _ in range(20):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
            child.start()
            child.terminate()
            child.join()
            command = subprocess.Popen(["sleep", "60"], preexec_fn=os.setsid)
            command.terminate()
            codes |= {child.exitcode, command.wait()}
        time.sleep(0.3)
        print(codes)
        """,
        prints="{-15}",
    ),
    "a subprocess inherits no mask and no descriptor": Program(
        """
        script = "grep SigBlk /proc/self/status; ls /proc/self/fd"
        done = subprocess.run(["bash", "-c", script], close_fds=False, capture_output=True)
        print(*done.stdout.decode().split())
        """,
        prints="SigBlk: 0000000000000000 0 1 2 3",
    ),
    "waits for all of its children": Program(
        """
        if os.fork() == 0:
            os._exit(5)
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
        os.wait()
        """,
        prints="5",
        exit_code=1,
        status="failed",
    ),
    # Threads
    "joins all threads": Program(
        """
        threading.Thread(target=time.sleep, args=[1.5]).start()
        for _ in range(2):
            for thread in threading.enumerate():
                if thread is not threading.current_thread():
                    thread.join()
        print(threading.active_count())
        """,
        prints="1",
    ),
    "hooks every new thread": Program(
        """
        seen = set()
        threading.setprofile(lambda *_: seen.add(threading.get_native_id()))
        thread = threading.Thread(target=time.sleep, args=[1.5])
        thread.start()
        thread.join()
        print(len(seen))
        """,
        prints="1",
    ),
    "a thread outlives the main thread": Program(
        "\nthreading.Timer(0.5, print, ['late']).start()", "late"
    ),
    "sets the threads of numpy before it imports that": Program(
        """
        import numpy, threadpoolctl
        print({pool["num_threads"] for pool in threadpoolctl.threadpool_info()})
        """,
        prints="{1}",
        first="import os; os.environ.update(OMP_NUM_THREADS='1', OPENBLAS_NUM_THREADS='1')",
        needs="threadpoolctl",
    ),
    # torch
    "a layer raises in the middle of the training": Program(
        """
        model = torch.nn.Sequential(torch.nn.Linear(2, 2))
        for batch in torch.utils.data.DataLoader([torch.ones(2), torch.ones(3)]):
            model(batch).sum().backward()
            print("step")
        """,
        prints="step",
        exit_code=1,
        status="failed",
        first="import torch",
        needs="torch",
    ),
    # gevent
    "gevent patches first": Program(
        GREENLETS.format(patch="", then=""), "1225", first=PATCH_ALL, needs="gevent"
    ),
    "gevent patches late": Program(
        GREENLETS.format(patch=PATCH_ALL, then=""), "1225", needs="gevent"
    ),
    "gevent gets SIGTERM": Program(
        GREENLETS.format(patch="", then=SIGTERM), "1225", first=PATCH_ALL, needs="gevent", **KILLED
    ),
    # Descriptors
    "closes all descriptors, and opens many files": Program(
        """
        os.closerange(3, 1024)
        files = [open(f"{number}.txt", "w") for number in range(8)]
        for file in files:
            print("mine", file=file, flush=True)
        time.sleep(1.5)
        print("done")
        """,
        prints="done",
    ),
    "closes each descriptor by itself, and opens many files": Program(
        """
        for number in range(3, 1024):
            try:
                os.close(number)
            except OSError:
                pass
        files = [open(f"{number}.txt", "w") for number in range(8)]
        time.sleep(1.5)
        for file in files:
            print("mine", file=file, flush=True)
        print("done")
        """,
        prints="done",
    ),
    "takes functions in C for what they are": Program(
        """
        import inspect, pickle
        from unittest import mock
        class System:
            close, mkdir, kill, exit = os.close, os.mkdir, os.kill, sys.exit
        System().close(os.dup(1))
        System().mkdir("made")
        os.rmdir("made")
        System().kill(os.getpid(), 0)
        for function in (os.close, os.mkdir, os._exit, os.execve, sys.exit):
            assert inspect.isbuiltin(function) and inspect.ismodule(function.__self__)
            assert pickle.loads(pickle.dumps(function)) is function
        assert System.close is os.close and "built-in" in repr(os.close)
        fake = mock.create_autospec(os)
        fake.close(3)
        fake.close.assert_called_once_with(3)
        print(os.mkdir in os.supports_dir_fd, inspect.signature(os.mkdir))
        System().exit(0)
        """,
        prints="True (path, mode=511, *, dir_fd=None)",
    ),
    "closes a descriptor twice in the last of its finalizers": Program(
        """
        class Late:
            def __del__(self, close=os.close, write=os.write, Refusal=OSError):
                try:
                    close(200)
                except Refusal:
                    write(1, b"refused")
        os.late = Late()
        os.modules = list(sys.modules.values())  # Python clears the globals of those that live on
        """,
        prints="refused",
    ),
    "puts its own file at every high number": Program(
        """
        mine = os.open("mine.txt", os.O_WRONLY | os.O_CREAT)
        for number in range(900, 1000):
            os.dup2(mine, number)
        time.sleep(1.5)
        print(sum(os.write(number, b"x") for number in range(900, 1000)))
        """,
        prints="100",
    ),
    "closes all descriptors, and gets SIGTERM": Program(
        f"""
        os.closerange(3, 1024)
        files = [open(f"{{number}}.txt", "w") for number in range(8)]
        {SIGTERM}
        """,
        prints="",
        **KILLED,
    ),
    "closes its standard streams": Program(
        """
        os.close(0)
        time.sleep(0.2)
        os.close(2)
        print("done")
        """,
        prints="done",
    ),
    "changes its folder": Program(
        "\nopen('here', 'w').close(); os.chdir('/'); time.sleep(0.2); print('done')", "done"
    ),
    # exec
    "exec": Program(
        """
        os.execvp("sh", ["sh", "-c", "grep SigBlk /proc/self/status; exit 4"])
        """,
        prints="SigBlk:\t0000000000000000",
        exit_code=4,
        status="terminated",
    ),
    "exec of an open file": Program(
        """
        if os.execve in os.supports_fd:
            os.execve(os.open("/bin/echo", os.O_RDONLY), ["echo", "hello"], {})
        """,
        prints="hello",
        status="terminated",
    ),
    "an exec that fails": Program(
        """
        with open("program", "w") as file:
            file.write("no program")
        os.chmod("program", 0o755)
        for path in ("./program", "./missing"):
            try:
                os.execv(path, [path])
            except OSError as error:
                print(type(error).__name__, end=" ")
        """,
        prints="OSError FileNotFoundError",
    ),
    # The sampler's signal
    "has its own handler of SIGURG": Program(
        f"""
        seen = []
        print(signal.getsignal(signal.SIGURG), end=" ")
        print(signal.signal(signal.SIGURG, lambda *_: seen.append(1)))
        {COMPUTE}
        signal.raise_signal(signal.SIGURG)
        signal.signal(signal.SIGURG, signal.SIG_DFL)
        {COMPUTE}
        print(seen)
        """,
        prints="0 0\n[1]",
    ),
    "reads its own wake-up descriptor": Program(
        f"""
        reading, writing = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(writing)
        signal.signal(signal.SIGUSR1, lambda *_: None)
        {COMPUTE}
        signal.raise_signal(signal.SIGUSR1)
        print(list(os.read(reading, 999)) == [signal.SIGUSR1])
        """,
        prints="True",
    ),
    "reads its own wake-up descriptor beside a loop": Program(
        """
        reading, writing = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(writing)
        async def main():
            for _ in range(200):
                [sum(range(1000)) for _ in range(100)]
                await asyncio.sleep(0)
        asyncio.run(main())
        os.write(writing, b"x")
        print(os.read(reading, 999))
        """,
        prints="b'x'",
    ),
    "blocks all signals, and looks for one": Program(
        f"""
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        {COMPUTE}
        print(signal.sigpending())
        """,
        prints="set()",
    ),
    "a handler raises while it computes": Program(
        """
        def ring(number, frame):
            raise TimeoutError
        signal.signal(signal.SIGALRM, ring)
        for _ in range(300):
            with contextlib.suppress(TimeoutError):
                signal.setitimer(signal.ITIMER_REAL, 0.002)
                while True:
                    pass
        print("all raised")
        """,
        prints="all raised",
    ),
    "its loop's result is a file that it never closes": Program(
        """
        async def main():
            file = open("result", "w")
            file.write("hello")
            await asyncio.sleep(0.6)
            return file
        asyncio.run(main())
        print(open("result").read())
        """,
        prints="hello",
    ),
    "resets its signals at exit": Program(
        """
        import atexit
        atexit.register(signal.set_wakeup_fd, -1)
        atexit.register(signal.pthread_sigmask, signal.SIG_BLOCK, [signal.SIGINT])
        """,
        prints="",
    ),
    "a fork has one thread": Program(
        """
        if not (child := os.fork()):
            os._exit(len(os.listdir("/proc/self/task")))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        """,
        prints="1",
    ),
    "draws random numbers": Program(
        f"""
        import random
        random.seed(1)
        {COMPUTE}
        print(random.random())
        """,
        prints="0.13436424411240122",
    ),
    "computes and collects just below the recursion limit": Program(
        f"""
        import gc
        def descend(depth):
            if depth:
                return descend(depth - 1)
            {COMPUTE}
        gc.set_threshold(1)
        descend(sys.getrecursionlimit() - 8)
        gc.set_threshold(700)
        print("deep")
        """,
        prints="deep",
    ),
    # Ctrl-C
    "Ctrl-C": Program("\nsignal.raise_signal(signal.SIGINT)", "", **INTERRUPTED),
    "catches Ctrl-C and goes on": Program(
        """
        try:
            threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
            time.sleep(60)
        except KeyboardInterrupt:
            print("went on")
        """,
        prints="went on",
    ),
    "Ctrl-C cancels its event loop": Program(
        """
        async def main():
            try:
                signal.raise_signal(signal.SIGINT)
                await asyncio.sleep(60)
            finally:
                print("cleaned up")
        asyncio.run(main())
        """,
        prints="cleaned up",
        **INTERRUPTED,
    ),
}

"""What `import asyncmon` loads, and what waits for its first use."""


def test_recording_loads_nothing_that_looks_at_the_program_or_writes_a_run(run_python):
    done = run_python("""
        import sys
        import asyncmon

        with asyncmon.timer("t"):
            asyncmon.record("loss", 1.0)
        asyncmon.emit("e")
        asyncmon.collect()
        print(*sys.modules)
    """)
    loaded = set(done.stdout.split())
    later = {f"asyncmon.{name}" for name in ("_probes", "_log", "_tracking", "remote", "sinks")}
    assert "asyncmon._bus" in loaded
    assert loaded & later == set()


def test_a_prompt_completes_every_public_name_once_before_and_after_its_first_use(run_python):
    done = run_python("""
        import asyncmon

        before = dir(asyncmon)
        from asyncmon import *
        after = dir(asyncmon)
        print({(before.count(name), after.count(name)) for name in asyncmon.__all__})
    """)
    assert done.stdout == "{(1, 1)}\n"

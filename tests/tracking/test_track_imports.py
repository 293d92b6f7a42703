NOT_FOR_WRITING = ("runs", "sinks", "bench", "cli", "testing", "integrations")
HEAVY = ("structlog", "rich", "torch", "pandas", "plotly")


def test_tracking_loads_only_what_writes_a_run(run_python):
    done = run_python("""
        import sys
        import asyncmon

        with asyncmon.track("run"):
            asyncmon.record("loss", 1.0)
        print(*sys.modules)
    """)
    loaded = set(done.stdout.split())
    assert "asyncmon._tracking.track" in loaded
    assert loaded & {*HEAVY, *(f"asyncmon.{name}" for name in NOT_FOR_WRITING)} == set()

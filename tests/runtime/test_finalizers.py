from asyncmon._runtime.finalizers import Finalizer


class Owner:
    pass


def test_each_of_an_owners_actions_runs_once_whether_asked_for_or_not():
    owner = Owner()
    calls = []
    asked = Finalizer(owner, lambda: calls.append("asked"))
    Finalizer(owner, lambda: calls.append("dropped"))
    asked.run()
    asked.run()
    assert calls == ["asked"]
    del owner
    assert calls == ["asked", "dropped"]


def test_nothing_of_ours_is_among_the_finalizers_that_python_goes_through_at_exit(run_python):
    done = run_python("""
        import weakref
        import asyncmon as mon
        from asyncmon._metrics.increments import Increments
        from asyncmon._metrics.registry import default
        from asyncmon.remote import Outbox

        increments = Increments(default)
        increments.take()
        kept = mon.Bus(), Outbox()
        owners = [type(info.weakref()) for info in weakref.finalize._registry.values()]
        print([owner for owner in owners if owner.__module__.startswith("asyncmon")])
    """)
    assert done.stdout.strip() == "[]", done.stderr

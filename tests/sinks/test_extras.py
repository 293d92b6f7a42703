def test_the_package_imports_without_extras_and_each_sink_names_its_own(run_python):
    done = run_python("""
        import sys
        extras = "torch tensorboard wandb prometheus_client opentelemetry".split()
        sys.modules.update(dict.fromkeys(extras))
        from asyncmon.sinks import *
        builds = PrometheusCollector, OpenTelemetryProducer, OpenTelemetrySpanSink
        for build in *builds, lambda: WandbSink(None):
            try:
                build()
            except ImportError as error:
                print(str(error).split()[-2])
    """)
    assert done.stdout.split() == ["'prometheus'", "'otel'", "'otel'", "'wandb'"]

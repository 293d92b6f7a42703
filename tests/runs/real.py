"""For runs of real processes."""


def codes(run):
    """Of its findings. `cpu_starved` is left out, as it is true whenever this machine is busy."""
    return [finding.code for finding in run.findings if finding.code != "cpu_starved"]

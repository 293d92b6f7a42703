import xml.etree.ElementTree as ElementTree

import pytest


@pytest.fixture
def run_suite(pytester):
    """Run source. Returns the result and, by test, the kind and text of any failure."""

    def run(source, *args):
        pytester.makepyfile(test_it=source)
        quick = ["-p", "no:hypothesispytest", "-p", "no:cacheprovider", "--junitxml=out.xml"]
        result = pytester.runpytest_subprocess(*quick, *args, timeout=100)
        outcomes = {}
        if (pytester.path / "out.xml").exists():
            for case in ElementTree.parse("out.xml").iter("testcase"):
                outcomes[case.get("name")] = "".join(f"{child.tag}: {child.text}" for child in case)
        return result, outcomes

    return run

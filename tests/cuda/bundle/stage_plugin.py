"""A pytest plugin for xdist: the most telling tests come first, and each result is logged as it arrives."""

import os
import re
from collections import Counter

import pytest
from stage_log import record

# These show most about the back end as a whole.
FIRST = re.compile("match(es)?_transformers|killed")
IS_CONTROLLER = "PYTEST_XDIST_WORKER" not in os.environ
_listed = set()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Every function's first case comes before any second one. Tests that use no GPU come last."""
    cases, keys = Counter(), {}
    for item in items:
        cases[item.function] += 1
        keys[item] = ("gpu" not in item.fixturenames, cases[item.function], not FIRST.search(item.name))
    items.sort(key=keys.get)


def pytest_xdist_node_collection_finished(ids):
    for test in ids:
        if test not in _listed:
            _listed.add(test)
            record("listed", test)


def pytest_runtest_logstart(nodeid):
    if IS_CONTROLLER:
        record("started", nodeid)


def pytest_collectreport(report):
    if report.failed:
        pytest_runtest_logreport(report)


def pytest_runtest_logreport(report):
    if not IS_CONTROLLER:
        return
    if report.failed:
        record("failed", report.nodeid)
        print(f"\nFAILED {report.nodeid}", report.longreprtext, report.capstdout + report.capstderr, sep="\n")
    elif report.skipped or report.when == "call":
        record(report.outcome, report.nodeid)


def pytest_report_teststatus(report):
    """No dots."""
    return report.outcome if report.when == "call" or report.failed else "", "", ""

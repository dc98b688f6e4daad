"""The tables and the chart that `make bench` writes, from made-up figures."""

import importlib
import json
import shutil
from xml.etree import ElementTree

import pytest

from support import ROOT

MACHINE = dict.fromkeys(("processor", "cores", "kernel", "python", "user", "backend", "seal"), "x")


def finding(tree, result):
    return {tree: {"tree": tree, "result": result, "admitted": False}}


@pytest.fixture
def publish(folder, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    module = importlib.import_module("peers_publish")
    shutil.copy(module.PAGE, folder / "page.md")
    for name, path in {"RESULTS": ".", "PAGE": "page.md", "CHART": "chart.svg"}.items():
        monkeypatch.setattr(module, name, folder / path)

    def run(place, figures):
        results = {"machine": MACHINE | {"emulated": False}, "figures": figures}
        (folder / f"{place}.json").write_text(json.dumps(results))
        module.publish()
        return module.PAGE.read_text()

    return run


def test_figures_absences_and_failures_are_shown(publish, folder):
    host = {
        "sandbox": {"start_up": 0.05, "rate": 30.0, "memory": "no way to tell"},
        "timeout": {"version": "9", "start_up": 0.001, "rate": 900.0},
        "processkit": {"start_up": 0.1, "rate": 10.0},
        "srt": {"not_run": "node is missing"},
    }
    page = publish("host", host)
    assert "| **sandbox run** | 50 ms |  | none: no way to tell | 30 |" in page
    assert "| sandbox-runtime + timeout | not run: node is missing |" in page

    audit = finding("a", "ended") | finding("b", "leaked") | finding("c", "not_started")
    guest = {
        "bare": {"end_1000": 0.5},
        "sandbox": {"end_1000": 1.5, "audit": finding("a", "ended") | finding("b", "ended")},
        "timeout": {"end_1000": 0.6, "audit": audit},
    }
    page = publish("guest", guest)
    assert "| GNU timeout | 1 of 2 | 0 of 1 | b, c (not started) |" in page
    assert "| **sandbox run** | 3x |" in page
    assert "| **sandbox run** | 50 ms |" in page
    assert publish("guest", guest) == page
    labels = [each.text for each in ElementTree.parse(folder / "chart.svg").iter()]
    assert {"1 ms", "50 ms"} <= set(labels)

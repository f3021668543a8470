"""The alert rules and the dashboard, against promtool and a daemon's metrics."""

import json
import re
import subprocess
import urllib.request
from pathlib import Path

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

from plateful.fleet.sources import open_source
from support import colour_detector
from support.helpers import create_jpeg, create_samples, find_free_port
from support.trays import create_trays

yaml = pytest.importorskip("yaml")

_MONITORING_DIRECTORY = Path(__file__).parents[2] / "deploy/monitoring"
_CASES_PATH = Path(__file__).with_name("alert_cases.yml")
_RULES = yaml.safe_load((_MONITORING_DIRECTORY / "alerts.yml").read_text())["groups"][0]["rules"]
_PANELS = json.loads((_MONITORING_DIRECTORY / "dashboard.json").read_text())["panels"]
_QUERIES = [
    re.sub(r"\$__\w+", "5m", target["expr"]) for panel in _PANELS for target in panel["targets"]
]
_GROUPING = re.compile(r"\b(?:by|on|group_left) \(([^)]*)\)")
_NON_SELECTOR = re.compile(r"\w+ *\(|\[\w+\]|\b(?:unless|or|bool)\b")
_SELECTOR = re.compile(r"\b([a-z_]\w*)(?:\{([^}]*)\})?")
_MATCHER = re.compile(r'(\w+)[=!]~?"([^"]*)"')
_TARGET_LABELS = {"job", "instance"}
"""Prometheus adds these, and the metric `up`."""


def run_promtool(*arguments):
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_alert_passes_its_promtool_test(require_programs):
    require_programs("promtool")
    run_promtool("test", "rules", _CASES_PATH)
    cases = yaml.safe_load(_CASES_PATH.read_text())["tests"]
    checks = [check for case in cases for check in case["alert_rule_test"]]
    fired_alerts = {check["alertname"] for check in checks if check["exp_alerts"]}
    assert fired_alerts == {rule["alert"] for rule in _RULES}


def test_dashboard_queries_are_valid_promql(require_programs, tmp_path):
    require_programs("promtool")
    rules = [{"record": f"query_{index}", "expr": query} for index, query in enumerate(_QUERIES)]
    (path := tmp_path / "rules.yml").write_text(
        yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]})
    )
    run_promtool("check", "rules", path)


def test_daemon_exports_every_metric_and_label_in_rules_and_dashboard(
    start_daemon, release_factory, tmp_path
):
    address = f"127.0.0.1:{find_free_port()}"
    client = start_daemon(
        "--metrics", address, *release_factory.trust_arguments, program=colour_detector.PROGRAM
    ).client
    client.learn(create_samples("rice", "pizza"))
    client.classify(create_jpeg("rice"))
    assert client.classify_items(create_trays()[0][1]).totals.needs_review  # Salad is unknown.
    with open_source(client.target) as source:
        source.write_file(tmp_path / "catalog", release_factory.private_key_path, 7)
    client.apply_catalog_file(tmp_path / "catalog")
    with urllib.request.urlopen(f"http://{address}/metrics", timeout=60) as response:
        families = text_string_to_metric_families(response.read().decode())
    samples = [sample for family in families for sample in family.samples]
    exported_labels = {"up": set()}
    for sample in samples:
        exported_labels.setdefault(sample.name, set()).update(sample.labels.items())
    assert exported_labels["plateful_catalog_info"] == {("digest", source.digest)}
    assert [sample.value for sample in samples if sample.name == "plateful_catalog_version"] == [7]
    # These values occur only after a failure or another RPC.
    other_labels = {("code", code.name) for code in grpc.StatusCode} | {("digest", "")}
    other_labels |= {("method", name) for name in vars(client._kiosk)}

    for expression in [*(rule["expr"] for rule in _RULES), *_QUERIES]:
        selectors = _SELECTOR.findall(_NON_SELECTOR.sub("", _GROUPING.sub("", expression)))
        assert selectors, expression
        label_names = set(_TARGET_LABELS)
        for metric, matchers in selectors:
            assert metric in exported_labels, expression
            label_names |= {name for name, _ in exported_labels[metric]}
            for name, pattern in _MATCHER.findall(matchers):
                assert name in label_names, expression
                if name not in _TARGET_LABELS:
                    labels = {(name, value) for value in pattern.split("|")}
                    assert labels <= exported_labels[metric] | other_labels, expression
        assert set(re.findall(r"\w+", " ".join(_GROUPING.findall(expression)))) <= label_names

"""What deploy/cloud asks of PostgreSQL, and its alert rules."""

import re
import shutil
import subprocess

import pytest
import yaml
from prometheus_client import REGISTRY

from hushfleet_cloud import metrics
from hushfleet_cloud.store.database import CONNECTIONS
from support import ROOT

CLOUD = ROOT / "deploy/cloud"
FREE_CONNECTIONS = 100 - 3 - 2  # less those of PostgreSQL's superuser, and of a backup
RULES = yaml.safe_load((CLOUD / "alerts.yaml").read_text())["groups"][0]["rules"]
# For each alert: series, a minute apart, that do not raise it, and ones that do.
CALLS = 'calls_total{method="Submit",code="%s"}'
CASES = {
    "NotReady": ({"ready": "1x40"}, {"ready": "0x40"}),
    "ReplicaDown": ({"ready": "1x38 0 0"}, {"ready": "1x20 0x20"}),
    "DiskFull": ({"disk_full": "0x40"}, {"disk_full": "0x38 1 0"}),
    "ObjectStoreDown": ({"object_store_up": "1x40"}, {"object_store_up": "0x40"}),
    "NoCoordinator": ({"coordinator": "1x40"}, {"coordinator": "0x40"}),
    "WorkersBehind": ({"waiting_records": "900-10x40"}, {"waiting_records": "100+10x40"}),
    "WorkersDying": ({"worker_deaths_total": "0x20 1x20"}, {"worker_deaths_total": "0+1x40"}),
    "CallsFailing": (
        {CALLS % "OK": "0+99x40", CALLS % "UNAVAILABLE": "0+1x40"},
        {CALLS % "OK": "0+99x40", CALLS % "UNAVAILABLE": "0+20x40"},
    ),
    "DevicesGone": ({"attached_devices": "100x10 90x30"}, {"attached_devices": "100x10 50x30"}),
    "CertificateEnding": (
        {"certificate_expiry_timestamp_seconds": "99000000x40"},
        {"certificate_expiry_timestamp_seconds": "9000000x40"},
    ),
}


def test_the_most_replicas_fit_in_postgresqls_default_connections():
    cloud = yaml.safe_load((CLOUD / "compose.yaml").read_text())["services"]["cloud"]["deploy"]
    cores = int(re.search(r"\d+", cloud["resources"]["limits"]["cpus"])[0])
    assert cloud["replicas"] * (CONNECTIONS + cores) <= FREE_CONNECTIONS

    text = (CLOUD / "kubernetes.yaml").read_text()
    specs = {each["kind"]: each["spec"] for each in yaml.safe_load_all(text)}
    pods = specs["HorizontalPodAutoscaler"]["maxReplicas"]
    pods += specs["Deployment"]["strategy"]["rollingUpdate"]["maxSurge"]
    assert pods * (CONNECTIONS + int(re.search(r"--workers=(\d+)", text)[1])) <= FREE_CONNECTIONS


def test_the_alerts_use_metrics_that_exist():
    assert metrics.READY
    used = {name for rule in RULES for name in re.findall(r"hushfleet_\w+", rule["expr"])}
    assert {name.removesuffix("_total") for name in used} <= {m.name for m in REGISTRY.collect()}


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_each_alert_fires_when_it_should_and_not_otherwise(tmp_path):
    assert [f"Hushfleet{name}" for name in CASES] == [rule["alert"] for rule in RULES]
    tests = [
        {
            "input_series": [{"series": f"hushfleet_{k}", "values": v} for k, v in series.items()],
            "interval": "1m",
            "promql_expr_test": [
                {
                    "expr": f'count(ALERTS{{alertname="Hushfleet{name}",alertstate="firing"}})',
                    "eval_time": "40m",
                    "exp_samples": [{"labels": "{}", "value": 1}] * fires,
                }
            ],
        }
        for name, cases in CASES.items()
        for fires, series in enumerate(cases)
    ]
    rules = str(CLOUD / "alerts.yaml")
    (tmp_path / "tests.yaml").write_text(yaml.safe_dump({"rule_files": [rules], "tests": tests}))
    for arguments in (("check", "rules", rules), ("test", "rules", tmp_path / "tests.yaml")):
        done = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

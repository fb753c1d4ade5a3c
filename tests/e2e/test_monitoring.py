"""The alerts and the dashboard's queries, in a real Prometheus."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import yaml

from tests.support.servers import UNTUNED, Server, chat_requests, free_port, wait_for

pytestmark = pytest.mark.skipif(
    not shutil.which("prometheus") and not os.environ.get("CI"), reason="needs Prometheus"
)

DEPLOY = Path(__file__).parents[2] / "deploy"
(RULES,) = yaml.safe_load((DEPLOY / "alerts.yml").read_text())["groups"]
# For each alert, a series with its values for 40 minutes: those that fire it, and those that don't.
SERIES = {
    "DraftloopDown": ('draftloop:up{part="engine"}', "0x40", "1x40"),
    "DraftloopEngineRestarting": ("draftloop:engine_restarts_total", "0x20 1 2x19", "5x40"),
    "DraftloopRequestsFailing": ('draftloop:request_errors_total{status="503"}', "0+1x40", "1x40"),
    "DraftloopOverloaded": ('draftloop:request_errors_total{status="429"}', "0+1x40", "1x40"),
    "DraftloopPartFailing": ('draftloop:up{part="trainer"}', "0x40", "1x35 0x5"),
    "DraftloopDroppingTraces": ("draftloop:traces_dropped_total", "0+1x40", "0 1x39"),
    "DraftloopDrafterRolledBack": ("draftloop:rollbacks_total", "0x20 1x20", "1x40"),
}


def test_each_alert_fires_alone_on_its_fault_and_not_otherwise(tmp_path):
    assert SERIES.keys() == {rule["alert"] for rule in RULES["rules"]}

    def case(series, values, alerts):
        firing = 'count by (alertname) (ALERTS{alertstate="firing"})'
        samples = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in alerts]
        return {
            "interval": "1m",
            "input_series": [{"series": series, "values": values}],
            "promql_expr_test": [{"expr": firing, "eval_time": "40m", "exp_samples": samples}],
        }

    cases = []
    for alert, (series, faulty, sound) in SERIES.items():
        cases += [case(series, faulty, [alert]), case(series, sound, [])]
    file = tmp_path / "cases.yml"
    file.write_text(yaml.safe_dump({"rule_files": [str(DEPLOY / "alerts.yml")], "tests": cases}))
    done = subprocess.run(["promtool", "test", "rules", file], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@contextmanager
def prometheus(server, folder):
    """Run our prometheus.yml against the server, and yield a function that makes queries."""
    config = yaml.safe_load((DEPLOY / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [server.url.split("//")[1]]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    shutil.copy(DEPLOY / "alerts.yml", folder)
    address = f"127.0.0.1:{free_port()}"
    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]
    command = ["prometheus", *options, f"--web.listen-address={address}"]
    client = httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False)

    def query(expression):
        try:
            response = client.get("/query", params={"query": expression})
        except httpx.ConnectError:
            return []
        assert response.status_code in (200, 503), response.text
        return response.json()["data"]["result"] if response.is_success else []

    with subprocess.Popen(command, cwd=folder) as process:
        try:
            yield query
        finally:
            process.terminate()


@pytest.mark.long
def test_every_panel_has_data_and_a_stopped_server_raises_an_alert(tiny_chat, tmp_path):
    panels = json.loads((DEPLOY / "dashboard.json").read_text())["panels"]
    expressions = [
        target["expr"].replace("$model", ".*").replace("$__rate_interval", "1m")
        for panel in panels
        for target in panel["targets"]
    ]
    with (
        Server(tiny_chat, tmp_path / "home", UNTUNED) as server,
        prometheus(server, tmp_path) as query,
    ):
        wait_for(lambda: query('up{job="draftloop"} == 1'), 60, "a scrape")
        server.wait_for_idle_trainer()
        assert server.http.post("/v1/chat/completions", json={}).status_code == 400
        (request,) = chat_requests(1)
        assert server.chat(request) == server.chat(request)
        for expression in expressions:
            wait_for(lambda: query(expression), 20, expression)  # noqa: B023
        assert not query("ALERTS")
        server.stop()
        wait_for(lambda: query('ALERTS{alertname="DraftloopDown"}'), 20, "the alert")

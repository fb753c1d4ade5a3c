"""The files under deploy/, against their schemas and against the product."""

import json
import os
import shlex
from importlib import resources
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import yaml

from actors.cluster.resources import plan_resources
from pipeline.cli import flags
from pipeline.cli.config import DEFAULTS, load_config

DEPLOY = Path(__file__).parents[2] / "deploy"
COMPOSE = yaml.safe_load((DEPLOY / "compose.yaml").read_text())
JOB = yaml.safe_load((DEPLOY / "kuberay" / "job.yaml").read_text())
CLUSTER = JOB["spec"]["rayClusterSpec"]


def test_the_compose_file():
    schema = resources.files("check_jsonschema") / "builtin_schemas/vendor/compose-spec.json"
    jsonschema.validate(COMPOSE, json.loads(schema.read_text()))
    services = COMPOSE["services"]
    assert services.keys() == {"draftloop", "redis", "mlflow", "prometheus", "grafana"}
    for service in services.values():
        for volume in service["volumes"]:
            source, _, _ = volume.partition(":")
            assert source in COMPOSE["volumes"] or (DEPLOY / source).is_file()
    assert load_config(services["draftloop"]["command"][2:]).mlflow.uri == "http://mlflow:5000"


def test_the_kubernetes_objects_and_the_jobs_pods():
    objects = list(yaml.safe_load_all((DEPLOY / "kuberay" / "around.yaml").read_text()))
    for group in (CLUSTER["headGroupSpec"], *CLUSTER["workerGroupSpecs"]):
        objects.append({"apiVersion": "v1", "kind": "Pod", **group["template"]})
    for each in objects:
        kubernetes_validate.validate(each, "1.34", strict=True)


@pytest.mark.skipif(not os.environ.get("KUBERAY_CRD"), reason="needs KubeRay's ray.io_rayjobs.yaml")
def test_the_job_against_kuberays_definition():
    def closed(schema):
        """Forbid unknown fields, as kubectl's strict validation does."""
        if isinstance(schema, dict):
            inner = {key: closed(value) for key, value in schema.items()}
            return inner | ({"additionalProperties": False} if "properties" in schema else {})
        return schema

    versions = yaml.safe_load(Path(os.environ["KUBERAY_CRD"]).read_text())["spec"]["versions"]
    (schema,) = (each["schema"]["openAPIV3Schema"] for each in versions if each["name"] == "v1")
    jsonschema.validate(JOB, closed(schema))


def test_the_jobs_command_fits_its_cluster(tmp_path):
    secret = tmp_path / "config.yaml"
    secret.write_text("redis.url: rediss://r\nmlflow.uri: https://m")
    _, _, *words = shlex.split(JOB["spec"]["entrypoint"])
    words[words.index("--config") + 1] = str(secret)
    nodes = {}
    for group in CLUSTER["workerGroupSpecs"]:
        limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
        node = {"CPU": int(limits["cpu"]), "GPU": int(limits["nvidia.com/gpu"])}
        nodes |= {(group["groupName"], number): node for number in range(group["replicas"])}
    config = load_config(flags.overrides(words, DEFAULTS))
    resources = plan_resources(config, nodes, "head", private=False)
    assert resources.rank == resources.trainer == {"CPU": 1, "GPU": 1}

"""/openapi.json. The routes parse their own bodies, so FastAPI has to be told of them."""

from collections.abc import Sequence
from importlib.metadata import version

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema

from serving.api.body import Body, Json

REFERENCE = "#/components/schemas/{model}"


def takes(*bodies: type[Body], keyed: bool = False) -> Json:
    about: Json = {"responses": {"default": {"description": "An error, in OpenAI's form"}}}
    if bodies:
        schema = {
            "anyOf": [
                {"$ref": REFERENCE.format(model=body.model_config["title"])} for body in bodies
            ]
        }
        about["requestBody"] = {
            "required": True,
            "content": {"application/json": {"schema": schema}},
        }
    return about | ({"security": [{"key": []}, {}]} if keyed else {})


def describe(app: FastAPI, bodies: Sequence[type[Body]]) -> None:
    app.version = version("draftloop")
    found = models_json_schema([(body, "validation") for body in bodies], ref_template=REFERENCE)[1]
    components = app.openapi().setdefault("components", {})
    components.setdefault("schemas", {}).update({s["title"]: s for s in found["$defs"].values()})
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}

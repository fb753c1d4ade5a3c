"""Completes /openapi.json. The routes parse their own bodies, so FastAPI has to be told of them.

A body is published under the `title` in its `model_config`, which outlives its class's name.
"""

from collections.abc import Sequence
from importlib.metadata import version

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema

from serving.api.body import Body, Json

REF_TEMPLATE = "#/components/schemas/{model}"


def takes(*bodies: type[Body], keyed: bool = False) -> Json:
    """Return the `openapi_extra` of a route that takes any of `bodies`, and a key if `keyed`."""
    extra: Json = {"responses": {"default": {"description": "An error, in the protocol's form"}}}
    if bodies:
        titles = [body.model_config["title"] for body in bodies]
        schema = {"anyOf": [{"$ref": REF_TEMPLATE.format(model=title)} for title in titles]}
        extra["requestBody"] = {
            "required": True,
            "content": {"application/json": {"schema": schema}},
        }
    if keyed:
        extra["security"] = [{"key": []}, {}]
    return extra


def add_components(app: FastAPI, bodies: Sequence[type[Body]]) -> None:
    """Add the schemas that `takes` refers to. Call it once the app has all its routes."""
    app.version = version("draftloop")
    _, document = models_json_schema(
        [(body, "validation") for body in bodies], ref_template=REF_TEMPLATE
    )
    schemas = {schema["title"]: schema for schema in document["$defs"].values()}
    components = app.openapi().setdefault("components", {})
    components.setdefault("schemas", {}).update(sorted(schemas.items()))
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}

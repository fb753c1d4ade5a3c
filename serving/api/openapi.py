"""/openapi.json. The routes parse their own bodies, so FastAPI has to be told of them."""

from importlib.metadata import version

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema

from serving.api.openai import protocol
from serving.api.openai.protocol import Body, Json

REFERENCE = "#/components/schemas/{model}"
BODIES: tuple[type[Body], ...] = (
    protocol.Chat,
    protocol.Completion,
    protocol.TokenizeText,
    protocol.TokenizeChat,
    protocol.Detokenize,
)


def takes(*bodies: type[Body], keyed: bool = False) -> Json:
    about: Json = {"responses": {"default": {"description": "An error, in OpenAI's form"}}}
    if bodies:
        schema = {"anyOf": [{"$ref": REFERENCE.format(model=body.__name__)} for body in bodies]}
        about["requestBody"] = {
            "required": True,
            "content": {"application/json": {"schema": schema}},
        }
    return about | ({"security": [{"key": []}, {}]} if keyed else {})


def describe(app: FastAPI) -> None:
    app.version = version("draftloop")
    found = models_json_schema([(body, "validation") for body in BODIES], ref_template=REFERENCE)[1]
    components = app.openapi().setdefault("components", {})
    components.setdefault("schemas", {}).update(found["$defs"])
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}

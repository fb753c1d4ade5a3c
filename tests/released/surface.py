"""Lists what the code offers now, by kind, in the form of a release's surface.json."""

import inspect
from pkgutil import resolve_name
from typing import get_args, get_type_hints, is_typeddict
from unittest import mock

from conf import schema
from pipeline.cli import entrypoint, flags
from pipeline.cli.config import DEFAULTS, GROUPS
from serving.api.admin import metrics
from serving.api.admin.routes import Admin
from serving.api.anthropic.protocol import MessagesRequest
from serving.api.app import create_app
from serving.api.openai.protocol import BODIES
from serving.api.responses.protocol import ResponsesRequest
from serving.core.status import ServerStatus

# What docs/extending.md offers, with the members that it names.
EXTENSION_POINTS = {
    "serving.core.sequence:SequenceState": [],
    "serving.core.tree:Node": ["token"],
    "serving.spec_decode.context:ProposerContext": [],
    "serving.spec_decode.proposer:Proposal": ["__init__"],
    "serving.spec_decode.proposer:Proposer": [
        *["select", "propose", "observe", "learn", "release"],
        *["erase", "expire", "state", "restore"],
    ],
    "serving.spec_decode.proposer:TrainedProposer": ["prepare", "swap"],
    "serving.spec_decode.baselines.retrieval.base:RetrievalProposer": ["continuations"],
    "serving.spec_decode.baselines.neural.self_draft:SelfDraftProposer": ["adapt"],
    "serving.spec_decode.baselines.policies.tree_builder:TreePolicy": ["explore"],
    "serving.spec_decode.baselines.policies.tree_builder:TreeBuilder": ["propose", "expand_levels"],
    "serving.spec_decode.baselines.light_heads.networks:LightHead": ["layers", "_step"],
    "training.recipes.base:Recipe": ["init_tensors", "loss", "weights", "evaluator", "export"],
    "serving.models.spec:ModelSpec": ["from_config", "layer_tensors", "build_layer"],
    "serving.models.families.llama:LlamaSpec": [],
    "serving.models.registry:FAMILIES": [],
    "conf.registry:DrafterKind": ["__init__"],
    "conf.registry:PROPOSERS": [],
    "conf.registry:POLICIES": [],
    "conf.registry:LIGHT_HEADS": [],
    "conf.registry:DRAFTER_KINDS": [],
    "conf.registry:HEADS": [],
}


def surface():
    parts = [mock.Mock() for _ in range(3)]
    app = create_app(*parts, Admin(parts[0], "", parts[2]))
    sections = {"": schema.Config} | {
        f"{name}.": hint
        for name, hint in get_type_hints(schema.Config).items()
        if hasattr(hint, "__dataclass_fields__")
    }
    return {
        "commands": {*entrypoint.COMMANDS, *entrypoint.DRAFTERS_ACTIONS},
        "keys": set(DEFAULTS),
        "choices": {
            *(f"{group}={name}" for group, names in GROUPS.items() for name in names),
            *(
                f"{prefix}{key}={choice}"
                for prefix, section in sections.items()
                for key, hint in get_type_hints(section).items()
                for choice in choices(hint)
            ),
        },
        "flags": {*flags.SHORT, *flags.SAME_NAME, *flags.RENAMED, *flags.WITHOUT_EFFECT},
        "routes": {f"{v} {path}" for path, verbs in app.openapi()["paths"].items() for v in verbs},
        "fields": {
            f"{body.model_config['title']}.{name}"
            for body in (*BODIES, MessagesRequest, ResponsesRequest)
            for name in body.model_fields
        },
        "metrics": {*metrics.COUNTERS, *metrics.GAUGES, *metrics.BREAKDOWNS},
        "status": set(status_keys(ServerStatus, "")),
        "python": set(python_names()),
    }


def choices(hint):
    return [hint] if isinstance(hint, str) else [c for h in get_args(hint) for c in choices(h)]


def status_keys(hint, prefix):
    if is_typeddict(hint):
        for key, inner in get_type_hints(hint).items():
            yield prefix + key
            yield from status_keys(inner, f"{prefix}{key}.")
    for inner in get_args(hint):
        yield from status_keys(inner, prefix)


def python_names():
    """Yield each extension point, its members, and their parameters with their positions."""
    for path, members in EXTENSION_POINTS.items():
        owner = resolve_name(path)
        yield path
        for name in members:
            member = getattr(owner, name)
            yield f"{path}.{name}"
            if callable(member):
                for position, parameter in enumerate(inspect.signature(member).parameters):
                    yield f"{path}.{name}({position}: {parameter})"

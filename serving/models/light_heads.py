"""Where release 0.1 defined and listed the trained heads that keep no KV cache.

A head that conf/registry.py lacks is looked for here, so one that is added below still works.
"""

import serving.drafters  # noqa: F401  (it gives a ModelSpec its old attribute names)
from serving.models.draft.shapes import Shapes
from serving.spec_decode.baselines.light_heads import networks
from serving.spec_decode.baselines.light_heads.networks import DEPTH, LightHead

__all__ = ["DEPTH", "LIGHT_HEADS", "LightHead", "Shapes"]

LIGHT_HEADS: dict[str, type[LightHead]] = {
    "medusa": networks.MedusaHead,
    "hydra": networks.HydraHead,
    "mlp": networks.MlpSpeculatorHead,
    "redrafter": networks.ReDrafterHead,
    "block": networks.DFlashHead,
}

"""Describes the machine for deploy/gpu-check.sh, and fails if the CUDA back end cannot run."""

import platform
import sys
from importlib.metadata import version

import torch

from conf.errors import UserError
from conf.schema import EngineConfig
from serving.ops.select import select_backend

if __name__ == "__main__":
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "transformers"))
    print(f"Python {platform.python_version()}, {packages}, CUDA {torch.version.cuda}")
    if "--cpu" not in sys.argv:
        try:
            select_backend(EngineConfig(backend="cuda"), head_dim=64)
        except UserError as error:
            sys.exit(f"{error}. With --cpu, the check runs without one.")
        for index in range(torch.cuda.device_count()):
            print(torch.cuda.get_device_properties(index))

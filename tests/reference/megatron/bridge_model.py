"""Builds a model with Megatron Bridge's own provider, from a `run_config.yaml`.

Bridge's packages import every model and trainer that it has, so here they are entered without running that.
"""

import functools
import importlib
import sys
import types
from pathlib import Path

import megatron.core
import torch
import yaml
from megatron.core import dist_checkpointing, process_groups_config
from megatron.core.process_groups_config import ProcessGroupCollection

_BRIDGE = Path(megatron.core.__file__).parents[3] / "megatron-bridge" / "megatron" / "bridge"


@functools.cache
def import_providers():
    for folder in sorted(path.parent for path in _BRIDGE.rglob("__init__.py")):
        name = ".".join(("megatron", *folder.relative_to(_BRIDGE.parent).parts))
        if not name.endswith("models.common"):
            sys.modules[name] = package = types.ModuleType(name)
            package.__path__ = [str(folder)]
    for module in ("gemma_vl.gemma3_vl_provider", "qwen_vl.qwen35_vl_provider", "qwen_vl.qwen3_vl_provider"):
        importlib.import_module(f"megatron.bridge.models.{module}")
    process_groups_config.warn_process_group_deprecation = lambda *_, **__: None  # it needs Python 3.12
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *_: None


def provider_of(run_folder):
    from megatron.bridge.utils.instantiate_utils import InstantiationMode, instantiate

    config = yaml.safe_load(next(Path(run_folder).glob("*/run_config.yaml")).read_text())
    return instantiate(config["model"], mode=InstantiationMode.STRICT)


def built(provider):
    provider._pg_collection = ProcessGroupCollection.use_mpu_process_groups()
    return provider.provide(pre_process=True, post_process=True)


def save(provider, sharded_state, run_folder):
    """Saves the weights, and the provider as Bridge's trainer writes it."""
    from megatron.bridge.training.utils.config_utils import _ConfigContainerBase as Container
    from megatron.bridge.utils.yaml_utils import safe_yaml_representers

    (step := run_folder / "iter_0000000").mkdir(parents=True, exist_ok=True)
    dist_checkpointing.save({**sharded_state, "checkpoint_version": 3.0, "iteration": 0}, str(step))
    del provider._pg_collection
    with safe_yaml_representers():
        (step / "run_config.yaml").write_text(yaml.safe_dump({"model": Container._convert_value_to_dict(provider)}))
    (run_folder / "latest_checkpointed_iteration.txt").write_text("0")

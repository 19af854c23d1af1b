"""nanotron: a safetensors file for each weight shard, and torch files for each rank's optimizer and scheduler."""

POINTER = "latest.txt"
METADATA = "checkpoint_metadata.json"
MODEL_CONFIG = "model_config.json"
RUN_CONFIG = "config.yaml"
OPTIMIZER_CONFIG = "optimizer/optimizer_config.json"

"""Finds and judges a LoRA adapter, which a checkpoint of any format may hold."""

CONFIG = "adapter_config.json"
# In the order in which peft looks for them.
ENTRY_FILES = ("adapter_model.safetensors", "adapter_model.bin")

"""PEFT adapters: their folders, and the LoRA factors inside a checkpoint of any format."""

"""Meaning for a nested state dict, as DCP and `torch.save` store one: its keys are the user's own."""

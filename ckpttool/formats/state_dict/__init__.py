"""Interprets a nested state dict, as DCP and `torch.save` store one. Its keys are the user's own."""

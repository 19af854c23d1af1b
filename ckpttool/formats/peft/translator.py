"""An adapter follows no family, so its tensors keep their names."""

from __future__ import annotations

from ckpttool.formats.hf.translator import counters_of, model_of

__all__ = ["counters_of", "model_of"]

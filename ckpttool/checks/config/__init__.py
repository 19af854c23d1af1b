"""Compares a model's tensors with its Hugging Face config. This needs only the index.

Each file holds the tensors to one thing that a config says, and serves any architecture that uses the usual words.
The table of classes has what is true of particular ones. The line's note says what could not be checked.
"""

from __future__ import annotations

from ckpttool.checks.base import Checker, Verdict, not_applicable
from ckpttool.core.findings import Check
from ckpttool.core.tensors import Role
from ckpttool.formats.registry import format_of

_SAYS_ITS_CLASS = {"model_type", "architectures", "_class_name"}


class ConfigCheck(Checker):
    line = Check.CONFIG

    def verdict(self) -> Verdict:
        checkpoint, config = self.checkpoint, self.checkpoint.state.model_config
        if checkpoint.names_from is not None:
            return not_applicable(Check.CONFIG, "an export may hold any part of a model")
        if format_of(checkpoint).has_own_settings:
            return not_applicable(Check.CONFIG, "the format's own settings are checked on the lines above")
        if checkpoint.dialect == "lora":  # an adapter folder has no model's config, and is loaded by name all the same
            from ckpttool.checks.config.loading import skipped_names

            skipped = skipped_names(checkpoint.role(Role.MODEL), has_adapters=True)
            return Verdict(self.line, list(skipped), note="names only")
        if not config or not config.keys() & _SAYS_ITS_CLASS:
            return not_applicable(Check.CONFIG, "no Hugging Face config")
        # Imported here, so that a save without a config does not wait for the rules' patterns to compile.
        from ckpttool.checks.config.rules import against_config

        return against_config(checkpoint, config)

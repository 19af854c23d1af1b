"""Lays out the help of the commands that write: their options by purpose, and each format's `--set` keys."""

from __future__ import annotations

import click

from ckpttool.core.grouping import grouped

_SECTIONS = {
    "Target": "to tp pp dp ep vpp pp_layout zero_stage settings like allow_loss",
    "Source": "last weights ema component parts config family param_order salvage",
    "Weights": "dtype weights_only merge_lora base quantise_like resize_vocab",
    "Part and names": "tower include exclude rename plain",
    "Training state": "lr step consumed_samples skip_samples",
    "Running": "",
}
_SECTION_OF = {name: title for title, names in _SECTIONS.items() for name in names.split()}


class WritingCommand(click.Command):
    def sections(self, ctx: click.Context) -> dict[str, list[click.Option]]:
        options = (option for option in self.get_params(ctx) if isinstance(option, click.Option))
        found = grouped(options, lambda option: _SECTION_OF.get(option.name or "", "Running"))
        return {title: found[title] for title in _SECTIONS if title in found}

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        from ckpttool.formats.set_keys import set_keys

        for title, options in self.sections(ctx).items():
            with formatter.section(title):
                formatter.write_dl([record for option in options if (record := option.get_help_record(ctx))])
        converts = any(option.name == "to" for option in self.params)
        with formatter.section(f"Keys of --set, by {'target' if converts else 'format'}"):
            formatter.write_dl([(name, ", ".join(keys)) for name, keys in set_keys(converts).items()])

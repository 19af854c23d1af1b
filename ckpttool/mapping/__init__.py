"""Owns every model's names. A model keeps its own unless one of the `tables/` says otherwise.

A naming is a table of reversible views, from one framework's names to the neutral ones. Those are the names of a
Hugging Face Llama or Qwen2-MoE: separate q, k and v, separate gate and up, one tensor for each expert, `[out, in]`
matrices, and rotary rows in two halves.

    catalog.builtin().recognise(names)     which naming some stored names follow, and how each tensor splits under TP
    translate.to_neutral / from_neutral    a model's tensors, through a naming
    hf_config                              `Architecture` to and from a `config.json`
"""

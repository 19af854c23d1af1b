"""Model families, as data.

Every framework's names map to one neutral naming, through a table of reversible views (`naming`). The neutral names
are those of a Hugging Face Llama or Qwen2-MoE: separate q, k and v, separate gate and up, one tensor for each expert,
`[out, in]` matrices, and rotary rows in two halves. `builtin.yaml` holds the tables and families that ship.

    catalog.builtin().recognise(names)     which table some stored names follow, and how each tensor splits under TP
    translate.to_neutral / from_neutral    a model's tensors, through a table
    hf_config                              `Architecture` to and from a `config.json`
"""

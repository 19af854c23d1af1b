"""NeMo's `.nemo` archives: a tar of a model's config, its weights and its tokenizer."""

NAME = "nemo"

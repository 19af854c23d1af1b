"""Fetch a published model, or continue a prompt greedily with models in local folders. Prints JSON.

published.py fetch REPOSITORY FOLDER     exit code 3 if the hub cannot be reached
published.py generate FOLDER...          the tokenizer is that of the first folder
"""

from __future__ import annotations

import json
import sys

PROMPT = "The capital of France is"
FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"]


def fetch(repository: str, folder: str) -> int:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        snapshot_download(repository, local_dir=folder, allow_patterns=FILES)
    except LocalEntryNotFoundError as error:
        print(error)
        return 3
    return 0


def generate(*folders: str) -> int:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, texts = AutoTokenizer.from_pretrained(folders[0]), []
    for folder in folders:
        model, loading = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
        assert not loading["missing_keys"] and not loading["mismatched_keys"], loading
        tokens = model.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=12, do_sample=False)
        texts.append(tokenizer.decode(tokens[0]))
    print(json.dumps(texts))
    return 0


if __name__ == "__main__":
    sys.exit({"fetch": fetch, "generate": generate}[sys.argv[1]](*sys.argv[2:]))

"""torchtitan's own checkpointer, the library torch_checkpointing: one `torch.save` file for each item and rank."""

import re

NAME, TITLE = "torch_checkpointing", "torchtitan's own checkpointer"
INDEX = "metadata.pkl"
RANK_FILE = re.compile(r"([\w-]+)_(0|[1-9]\d*)\.pt")
MODEL, OPTIMIZER = "model", "optimizer"
TRAIN_STATE, SCHEDULER, DATALOADER = "train_state", "lr_scheduler", "dataloader"


def rank_file_name(item: str, rank: int) -> str:
    return f"{item}_{rank}.pt"

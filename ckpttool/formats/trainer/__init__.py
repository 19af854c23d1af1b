"""A transformers Trainer's `checkpoint-N` as a target: for one process, for FSDP2, or for DeepSpeed.

It is never a source format. Its parts are found and read as components, each by its own format.
"""

NAME, TITLE = "trainer", "a Trainer's folder"

site_name: ckpttool
site_description: Verify, reshard and convert distributed training checkpoints
theme:
  name: readthedocs
  highlightjs: false # it would be fetched from another site
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - Guides:
      - guides/guard.md
      - guides/restart.md
      - guides/change-framework.md
      - guides/publish.md
      - guides/investigate.md
      - guides/rescue.md
  - Interfaces: [commands.md, options.md, json.md, api.md]
  - Commands in detail: [edits.md, runs.md, diagnose.md, repair.md, interval.md, report.md]
  - Checks: [saves.md, findings.md, faults.md, seal.md, safety.md]
  - Models: [families.md, models.md, optimizers.md]
  - Formats:
      - formats/dcp.md
      - formats/megatron.md
      - formats/megatron_fsdp.md
      - formats/zarr.md
      - formats/nemo.md
      - formats/deepspeed.md
      - formats/nvme.md
      - formats/nanotron.md
      - formats/fsdp.md
      - formats/torch_checkpointing.md
      - formats/orbax.md
      - formats/lora.md
      - formats/exports.md
  - At scale: [scale.md, object-stores.md, gpu.md, performance.md]
  - The project: [architecture.md, limits.md]

"""Saves `fixtures/further/nemo/one-file` with NeMo's own `SaveRestoreConnector`, around a small torch model.

    pip download --no-deps nemo-toolkit==2.3.0 && python save.py WHEEL OUT

Only that class is taken from the wheel. The rest of NeMo, Lightning and OmegaConf are stand-ins.
"""

import json
import sys
import zipfile
from pathlib import Path
from unittest.mock import MagicMock

import torch
from safetensors.torch import save_file

UNUSED = (
    "lightning.pytorch.trainer.trainer omegaconf omegaconf.omegaconf nemo.core nemo.utils nemo.utils.app_state "
    "nemo.utils.get_rank nemo.utils.model_utils"
)


class Model(torch.nn.Sequential):
    def to_config_file(self, path2yaml_file):
        Path(path2yaml_file).write_text("sample_rate: 16000\ntarget: tiny.Model\n")

    def has_native_or_submodules_artifacts(self):
        return False

    def has_nemo_submodules(self):
        return False


if __name__ == "__main__":
    sys.modules.update({name: MagicMock() for name in UNUSED.split()})
    exec(zipfile.ZipFile(sys.argv[1]).read("nemo/core/connectors/save_restore_connector.py"), names := {})
    torch.manual_seed(0)
    out, model = Path(sys.argv[2]), Model(torch.nn.Conv1d(4, 6, 3), torch.nn.BatchNorm1d(6), torch.nn.Linear(6, 5))
    names["SaveRestoreConnector"]().save_to(model, str(out / "checkpoint/model.nemo"))
    save_file({f"model/{name}": tensor for name, tensor in model.state_dict().items()}, out / "truth.safetensors")
    facts = {"framework": "nemo", "version": "2.3.0", "command": "python save.py WHEEL OUT"}
    (out / "case.json").write_text(json.dumps(facts, indent=1) + "\n")

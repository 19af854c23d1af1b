"""Load exports of the models that `save_architectures.py` saved, and print as JSON the tensors that differ.

python load_architectures.py SAVED EXPORTS      # EXPORTS/<class> is an export of SAVED/<class>/rich
"""

import json
import sys
import warnings
from pathlib import Path

import transformers
from safetensors.torch import load_file
from save_architectures import misloaded

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    saved, found = Path(sys.argv[1]), {}
    for export in sorted(Path(sys.argv[2]).iterdir()):
        rich = saved / export.name / "rich"
        computed = json.loads((rich / "facts.json").read_text())["misloaded"]
        wrong = misloaded(getattr(transformers, export.name), load_file(rich / "memory.safetensors"), export)
        found[export.name] = [name for name in wrong if name not in computed]
    print(json.dumps(found))

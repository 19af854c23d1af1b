"""Saves the cases of `fixtures/orbax/`: a small network under optax's AdamW, sharded over four CPU devices.

    pip install orbax-checkpoint optax safetensors && python save.py OUT

The truth comes from the live arrays.
"""

import json
import os
import sys
from importlib.metadata import version
from pathlib import Path

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from safetensors.numpy import save_file

STEPS = 3
HANDLERS = {
    "zarr3": {"use_zarr3": True},
    "plain-files": {"use_ocdbt": False},
}


def trained():
    mesh, random = Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y")), np.random.default_rng(0)

    def parameter(shape, dtype, *axes):
        return jax.device_put(random.normal(size=shape).astype(dtype), NamedSharding(mesh, PartitionSpec(*axes)))

    params = {
        "embed": {"embedding": parameter((12, 32), jnp.bfloat16, "x")},
        "layers": [{"kernel": parameter((32, 48), np.float32, "x", "y"), "bias": parameter((48,), np.float32)}],
    }

    def loss(params):
        (layer,) = params["layers"]
        return jnp.square(params["embed"]["embedding"] @ layer["kernel"] + layer["bias"]).mean()

    optimizer = optax.adamw(1e-2)

    @jax.jit
    def update(params, state):
        changes, state = optimizer.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, changes), state

    state = optimizer.init(params)
    for _ in range(STEPS):
        params, state = update(params, state)
    return {"params": params, "opt_state": state, "step": STEPS, "seen": np.zeros(5, np.int64), "note": "tiny"}


def describe(case, tree, special):
    leaves = jax.tree_util.tree_leaves_with_path({key: tree[key] for key in ("params", "opt_state", "seen")})
    named = {jax.tree_util.keystr(path, simple=True, separator="."): np.array(leaf) for path, leaf in leaves}
    truth = {f"{'model' if name.startswith('params') else 'extra'}/{name}": leaf for name, leaf in named.items()}
    save_file(truth, case / "truth.safetensors")
    facts = {"framework": "orbax", "version": version("orbax-checkpoint"), "step": STEPS, "special": special}
    (case / "case.json").write_text(json.dumps(facts | {"command": "python save.py OUT"}, indent=1) + "\n")


if __name__ == "__main__":
    out, tree = Path(sys.argv[1]).resolve(), trained()
    with ocp.CheckpointManager(out / "manager/checkpoint") as manager:
        items = ocp.args.Composite(state=ocp.args.PyTreeSave(tree), config=ocp.args.JsonSave({"width": 32}))
        manager.save(STEPS, args=items)
    describe(out / "manager", tree, "A CheckpointManager's run with the defaults, OCDBT and zarr 2, and a JSON item")
    for name, options in HANDLERS.items():
        small = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=512), tree) if name == "zarr3" else None
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)) as checkpointer:
            checkpointer.save(out / name / "checkpoint", args=ocp.args.PyTreeSave(tree, save_args=small))
        describe(out / name, tree, f"One tree, saved with {options}")

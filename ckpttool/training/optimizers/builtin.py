"""The tables of the optimizers that ckpttool knows by itself."""

from __future__ import annotations

from ckpttool.training.optimizers.table import Geometry, Optimizer, Slot, Words

_TORCH_ADAMW = {
    "amsgrad": False,
    "maximize": False,
    "foreach": None,
    "capturable": False,
    "differentiable": False,
    "fused": None,
    "decoupled_weight_decay": True,
}
_ADAM_OPTIONS = {"betas": ("adam_beta1", "adam_beta2"), "eps": ("adam_eps",)}

ADAM = Optimizer(
    "AdamW",
    (Slot("exp_avg", moment=1, limit=1e6), Slot("exp_avg_sq", moment=2, limit=1e12)),
    {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0},
    {
        "torch": Words(group=_TORCH_ADAMW),
        "torchtitan": Words(group=_TORCH_ADAMW | {"foreach": False, "fused": True}),
        # With these, torch's AdamW, FusedAdam and CPUAdam all find what they read.
        "deepspeed": Words(group={"bias_correction": True, "amsgrad": False, "maximize": False}),
        "megatron": Words(
            "adam",
            group={"bias_correction": True},
            defaults={"weight_decay": 0.01},
            options=_ADAM_OPTIONS,
            dtype_options=("exp_avg_dtype", "exp_avg_sq_dtype"),
        ),
        "nanotron": Words("adamW", _TORCH_ADAMW | {"fused": True}, {"betas": (0.9, 0.95)}, _ADAM_OPTIONS),
    },
)
AMSGRAD = Optimizer(
    "AMSGrad", (*ADAM.slots, Slot("max_exp_avg_sq", moment=2, loose=True)), frameworks={"megatron": Words("adam")}
)
SGD = Optimizer("SGD", (Slot("momentum_buffer", moment=1, loose=True),), frameworks={"megatron": Words("sgd")})

BUILTIN = (
    ADAM,
    AMSGRAD,
    SGD,
    Optimizer("RMSprop", (Slot("square_avg", moment=2, loose=True),)),
    Optimizer("Adagrad", (Slot("sum", loose=True),)),
    Optimizer("bitsandbytes", (Slot("state1", loose=True),)),
    Optimizer(
        "torch's Adafactor",
        (Slot("row_var", Geometry.ROW), Slot("col_var", Geometry.COLUMN), Slot("variance", loose=True)),
    ),
    Optimizer(
        "transformers' Adafactor",
        (Slot("exp_avg_sq_row", Geometry.ROW), Slot("exp_avg_sq_col", Geometry.COLUMN), Slot("RMS", Geometry.SCALAR)),
    ),
)
SLOTS = {slot.name: slot for table in BUILTIN for slot in table.slots}
STATE_NAMES = [name for name, slot in SLOTS.items() if slot.moment or slot.geometry is not Geometry.ELEMENT]
"""These names always mean an optimizer's state. A model may well have a `sum` or a `variance`."""
FOLLOW_THE_STEP = ("step", "mu_product", "mu", "eta")
"""These scalars of Adam, NAdam and ASGD depend on the number of updates alone, and so not on how a tensor is cut."""
BOOKKEEPING = frozenset(
    {"params", "param_names", "name", "step", "initial_lr", "max_lr", "min_lr", "moe", "foreach", "fused", "capturable"}
)
"""These entries of a parameter group do not change what an update computes."""
ON_IN_ADAMW = ("decoupled_weight_decay", "bias_correction", "adam_w_mode")
"""These are the only further entries that are true in the group of a plain AdamW."""

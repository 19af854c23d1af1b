"""Stand-ins for Transformer Engine's modules, so that Megatron's own specs for it build and run on a CPU.

Each is one of Megatron's local modules with the parameters, their order and the extra state of the real one.
"""

import functools
import importlib
import inspect
import pickle
import sys

import torch
from megatron.core.extensions import transformer_engine as engine
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch.nn import functional


class WithExtraState:
    """It is read as strictly as any release does."""

    def get_extra_state(self):
        return torch.frombuffer(bytearray(pickle.dumps(None)), dtype=torch.uint8)

    def set_extra_state(self, state):
        assert pickle.loads(state.numpy().tobytes()) is None


def known_to(base, arguments):
    return {name: value for name, value in arguments.items() if name in inspect.signature(base.__init__).parameters}


def norm_parameters(config, size, prefix=""):
    names = ("weight", "bias") if config.normalization == "LayerNorm" else ("weight",)
    parameters = {prefix + name: torch.nn.Parameter(torch.zeros(size, dtype=config.params_dtype)) for name in names}
    for parameter in parameters.values():
        parameter.sequence_parallel = config.sequence_parallel  # Megatron then sums its gradient over the ranks
    return parameters


def normalized(config, eps, x, weight, bias=None):
    weight = weight.float() + config.layernorm_zero_centered_gamma
    if bias is None:
        return functional.rms_norm(x.float(), weight.shape, weight, eps).to(x.dtype)
    return functional.layer_norm(x.float(), weight.shape, weight, bias.float(), eps).to(x.dtype)


class TENorm(WithExtraState, torch.nn.Module):
    returns_residual = False

    def __init__(self, config, hidden_size, eps=1e-5, **_):
        super().__init__()
        self.config, self.eps, self.zero_centered_gamma = config, eps, config.layernorm_zero_centered_gamma
        self._parameters.update(norm_parameters(config, hidden_size))

    def forward(self, x):
        return normalized(self.config, self.eps, x, *self.parameters())


class TEColumnParallelLinear(WithExtraState, ColumnParallelLinear):
    def __init__(self, *sizes, **arguments):
        super().__init__(*sizes, **known_to(ColumnParallelLinear, arguments))


class TELayerNormColumnParallelLinear(TEColumnParallelLinear):
    def __init__(self, *sizes, **arguments):
        super().__init__(*sizes, **arguments)
        self._parameters = norm_parameters(self.config, self.input_size, "layer_norm_") | self._parameters

    def forward(self, x):
        norm = (parameter for name, parameter in self.named_parameters() if name.startswith("layer_norm_"))
        return super().forward(normalized(self.config, self.config.layernorm_epsilon, x, *norm))


class TERowParallelLinear(WithExtraState, RowParallelLinear):
    def __init__(self, *sizes, **arguments):
        super().__init__(*sizes, **known_to(RowParallelLinear, arguments))

    def forward(self, x):
        output, bias = super().forward(x)
        return output.clone(), bias  # experts add their bias in place


class TELinear(WithExtraState, torch.nn.Linear):
    """Every rank holds all of it."""

    def __init__(self, input_size, output_size, *, config, bias, parallel_mode, **_):
        assert parallel_mode == "duplicated"
        super().__init__(input_size, output_size, bias, dtype=config.params_dtype)
        for parameter in self.parameters():
            parameter.sequence_parallel = config.sequence_parallel

    def forward(self, x):
        return super().forward(x), None


class TEDotProductAttention(WithExtraState, DotProductAttention):
    def __init__(self, config, *args, v_channels=None, **arguments):
        super().__init__(config, *args, **known_to(DotProductAttention, arguments))
        if v_channels:
            self.hidden_size_per_partition = v_channels * self.num_attention_heads_per_partition

    def forward(self, query, key, value, mask, packed_seq_params=None, attention_bias=None, **arguments):
        if attention_bias is not None:  # it is the whole mask
            heads = (tensor.permute(1, 2, 0, 3) for tensor in (query, key, value))
            mixed = functional.scaled_dot_product_attention(
                *heads, attention_bias, scale=self.softmax_scale, enable_gqa=True
            )
            return mixed.permute(2, 0, 1, 3).flatten(2)
        if packed_seq_params is None:
            # The real kernel makes a causal mask and a window by itself.
            return super().forward(query, key, value, None, **arguments)
        assert len(packed_seq_params.cu_seqlens_q) == 2, "one image alone"
        heads = (tensor.transpose(0, 1) for tensor in (query, key, value))
        return functional.scaled_dot_product_attention(*heads).transpose(0, 1).flatten(1)

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        state, axes = self.state_dict(keep_vars=True), {"softmax_offset": 0}
        groups = {"tp_group": self.pg_collection.tp, "dp_cp_group": metadata["dp_cp_group"]}
        return make_sharded_tensors_for_checkpoint(state, prefix, axes, sharded_offsets, **groups)


@functools.cache
def install():
    """Puts the stand-ins wherever Megatron has imported the real classes, or has noted that they are missing."""
    from megatron.core.extensions import transformer_engine_spec_provider as provider
    from megatron.core.models.gpt import experimental_attention_variant_module_specs, gpt_layer_specs
    from megatron.core.transformer import transformer_block

    # Some defaults hold the real norm, and blocks choose their last one as they are imported.
    engine.TENorm.__new__ = lambda _, *args, **arguments: TENorm(*args, **arguments)
    transformer_block.LayerNormImpl = TENorm
    classes = (TENorm, TEColumnParallelLinear, TELayerNormColumnParallelLinear, TERowParallelLinear, TELinear)
    stand_ins = {kind.__name__: kind for kind in (*classes, TEDotProductAttention)}
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and module:
            vars(module).update({name: kind for name, kind in stand_ins.items() if name in vars(module)})
    provider.TESpecProvider.REQUIRES, provider._TENormWithResidual = None, TENorm
    provider.is_te_min_version = lambda *_: True
    for module in (gpt_layer_specs, experimental_attention_variant_module_specs):
        module.HAVE_TE, module.TESpecProvider = True, provider.TESpecProvider
    importlib.reload(importlib.import_module("megatron.core.models.hybrid.hybrid_layer_specs"))

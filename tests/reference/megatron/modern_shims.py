"""Stand-ins that let newer Megatron layers and optimizers run on a CPU. Each function is one shim."""

import functools


def mla():
    """The local attention kernel lacks the two head widths that MLA passes; only its last reshape needs one."""
    from megatron.core.transformer.dot_product_attention import DotProductAttention as Kernel

    original = Kernel.__init__

    @functools.wraps(original)
    def init(self, config, *args, k_channels=None, v_channels=None, **kwargs):
        original(self, config, *args, **kwargs)
        if v_channels:
            self.hidden_size_per_partition = v_channels * self.num_attention_heads_per_partition

    Kernel.__init__ = init

    from megatron.core.transformer import multi_latent_attention

    multi_latent_attention.QuantizedTensor = type("QuantizedTensor", (), {})  # None without Transformer Engine


def yarn():
    """YaRN makes its frequencies on the GPU unless it is told not to."""
    from megatron.core.models.common.embeddings import YarnRotaryEmbedding as Yarn

    original = Yarn.__init__
    Yarn.__init__ = lambda *args, **kwargs: original(*args, **kwargs | {"use_cpu_initialization": True})


def mtp():
    """MTP tests its projection against classes that are mocks without Transformer Engine."""
    from megatron.core.transformer import multi_token_prediction

    multi_token_prediction.is_inference_column_parallel_linear = lambda module: False


def before_import_muon():
    """0.21 imports SOAP from a module that emerging-optimizers 0.3.0 has under another name."""
    import sys
    import typing

    import typing_extensions

    typing.override = typing_extensions.override  # the package is written for Python 3.12
    import emerging_optimizers.soap

    sys.modules["emerging_optimizers.legacy_soap"] = emerging_optimizers.soap


def before_import_lion():
    """Its step is compiled, which the stand-ins for CUDA do not survive."""
    import os

    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    before_import_muon()


def before_import_fsdp():
    import os

    del os.environ["CUDA_DEVICE_MAX_CONNECTIONS"]


def before_import_hybrid():
    """Stands in for mamba-ssm's norm and its fused scan, with the recurrence of the Mamba-2 paper step by step."""
    import sys
    import types

    import torch
    from torch.nn.functional import conv1d, pad, rms_norm, silu, softplus

    class RMSNorm(torch.nn.Module):
        def __init__(self, size, eps, group_size, dtype=None, **_):
            super().__init__()
            self.weight, self.eps, self.group = torch.nn.Parameter(torch.ones(size, dtype=dtype)), eps, group_size

        def forward(self, x):
            return rms_norm(x.unflatten(-1, (-1, self.group)), (self.group,), eps=self.eps).flatten(-2) * self.weight

    def scan(projected, kernel, bias, dt_bias, rates, D, headdim, ngroups, **_):
        heads, inner = len(rates), len(rates) * headdim
        z, mixed, dt = projected.split([inner, len(kernel), heads], -1)
        mixed = silu(conv1d(pad(mixed.mT, (kernel.shape[1] - 1, 0)), kernel[:, None], bias, groups=len(kernel))).mT
        x, dt = mixed[..., :inner].unflatten(-1, (heads, headdim)).float(), softplus(dt + dt_bias)
        B, C = mixed[..., inner:].unflatten(-1, (2, ngroups, -1)).repeat_interleave(heads // ngroups, -2).unbind(-3)
        state, outputs = 0, []
        for t in range(x.shape[1]):
            step = dt[:, t, :, None, None]
            state = state * torch.exp(step * rates[:, None, None]) + step * x[:, t, :, :, None] * B[:, t, :, None]
            outputs.append((state * C[:, t, :, None]).sum(-1) + D[:, None] * x[:, t])
        return torch.stack(outputs, 1).flatten(-2).to(z.dtype) * silu(z)

    for name in ("", ".ops", ".ops.triton", ".ops.triton.layernorm_gated", ".ops.triton.ssd_combined"):
        sys.modules[f"mamba_ssm{name}"] = module = types.ModuleType(f"mamba_ssm{name}")
        module.RMSNorm, module.__version__ = RMSNorm, "2.3.2"
        module.mamba_chunk_scan_combined = module.mamba_split_conv1d_scan_combined = scan
        module.__spec__ = __import__("importlib.machinery").machinery.ModuleSpec(module.__name__, None)


def delta_net():
    """Gated delta nets run on Megatron's own torch kernel, which still asks for two functions of `fla`."""
    import cpu_shim
    import torch
    from megatron.core.ssm.gated_delta_net import common, gdn

    def convolve(x, weight, bias=None, **_):
        padded = torch.nn.functional.pad(x.transpose(1, 2), (weight.shape[-1] - 1, 0))
        mixed = torch.nn.functional.conv1d(padded, weight[:, None], bias, groups=len(weight))
        return torch.nn.functional.silu(mixed).transpose(1, 2), None

    torch.rand = cpu_shim._on_cpu(torch.rand)
    common.HAVE_FLA = True
    common.l2norm = gdn.l2norm = lambda x, dim=-1, eps=1e-6: common.torch_l2norm(x, eps)
    common.causal_conv1d = gdn.causal_conv1d = convolve


def hybrid():
    """The stock hybrid stack names Transformer Engine's classes. STACK has local ones, with the norms apart.

    Use with `--spec modern_shims STACK`.
    """
    from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add as add
    from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
    from megatron.core.ssm import gated_delta_net, mamba_layer, mamba_mixer, mlp_layer
    from megatron.core.tensor_parallel import ColumnParallelLinear as Column
    from megatron.core.tensor_parallel import RowParallelLinear as Row
    from megatron.core.transformer import attention, dot_product_attention, enums, mlp
    from megatron.core.transformer.spec_utils import ModuleSpec
    from megatron.core.transformer.torch_norm import WrappedTorchNorm as Norm
    from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules

    delta_net()

    def mixing(module, parts, **params):
        block = ModuleSpec(module, params, parts)
        return ModuleSpec(
            TransformerLayer,
            {},
            TransformerLayerSubmodules(input_layernorm=Norm, self_attention=block, self_attn_bda=add),
        )

    mixer = ModuleSpec(mamba_mixer.MambaMixer, {}, mamba_mixer.MambaMixerSubmodules(in_proj=Column, out_proj=Row))
    heads = attention.SelfAttentionSubmodules(
        linear_qkv=Column, core_attention=dot_product_attention.DotProductAttention, linear_proj=Row
    )
    feed = functools.partial(mlp.MLP.as_mlp_submodule, submodules=mlp.MLPSubmodules(linear_fc1=Column, linear_fc2=Row))
    globals()["STACK"] = ModuleSpec(
        HybridStack,
        {},
        HybridStackSubmodules(
            final_norm=Norm,
            mamba_layer=ModuleSpec(
                mamba_layer.MambaLayer, {}, mamba_layer.MambaLayerSubmodules(norm=Norm, mixer=mixer, mamba_bda=add)
            ),
            gdn_layer=mixing(
                gated_delta_net.GatedDeltaNet,
                gated_delta_net.GatedDeltaNetSubmodules(in_proj=Column, out_norm=Norm, out_proj=Row),
            ),
            attention_layer=mixing(attention.SelfAttention, heads, attn_mask_type=enums.AttnMaskType.causal),
            mlp_layer=ModuleSpec(
                mlp_layer.MLPLayer, {}, TransformerLayerSubmodules(pre_mlp_layernorm=Norm, mlp=feed, mlp_bda=add)
            ),
        ),
    )


def sgd():
    """Megatron makes no state for SGD before it loads, and so stops at any checkpoint with that, its own too."""
    import torch
    from megatron.core.optimizer.optimizer import MegatronOptimizer

    def init_state(optimizer, config=None):
        for parameter in (own for group in optimizer.param_groups if group["momentum"] for own in group["params"]):
            optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))

    init = MegatronOptimizer.__init__
    MegatronOptimizer.__init__ = lambda self, optimizer, config, _=None: init(self, optimizer, config, init_state)

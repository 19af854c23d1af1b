"""Lists the names that torch, NumPy and the frameworks put into every checkpoint of theirs.

Exact names and never whole packages: torch alone has many functions that would run whatever they are given.
"""

from __future__ import annotations

from ckpttool.containers.pickle.read import Name
from ckpttool.containers.torch.tensors import STORAGE_DTYPES, TENSOR_BUILDERS
from ckpttool.core.arrays.dtypes import DTYPES

_BUILTINS = "bytearray bytes complex dict float frozenset int list set slice tuple"
_NUMPY = "_reconstruct scalar"
_PATHS = "PosixPath PurePosixPath"
_SHARD = "torch.distributed._shard"
_DCP = "torch.distributed.checkpoint"
_BY_MODULE = {
    "__builtin__": _BUILTINS,
    "builtins": _BUILTINS,
    "_codecs": "encode",
    "_io": "BytesIO",
    "argparse": "Namespace",
    "collections": "Counter OrderedDict defaultdict deque",
    "datetime": "timedelta",
    "pathlib": _PATHS,
    "pathlib._local": _PATHS,
    "signal": "Signals",
    "types": "SimpleNamespace",
    "uuid": "UUID",
    "numpy": "dtype ndarray",
    "numpy._core.multiarray": _NUMPY,
    "numpy.core.multiarray": _NUMPY,
    "torch": " ".join(("Size Tensor device", *DTYPES, *STORAGE_DTYPES)),
    "torch._utils": "_rebuild_wrapper_subclass",
    "torch.serialization": "_get_layout",
    "torch.storage": "UntypedStorage",
    "torch.distributed._mesh_layout": "_FlatLayout _MeshLayout",
    f"{_SHARD}.metadata": "ShardMetadata",
    f"{_SHARD}.sharded_tensor.api": "ShardedTensor ShardedTensor.ProcessGroupState",
    f"{_SHARD}.sharded_tensor.metadata": "MEM_FORMAT_ENCODING ShardedTensorMetadata TensorProperties",
    f"{_SHARD}.sharded_tensor.shard": "Shard",
    f"{_SHARD}.sharding_spec.chunk_sharding_spec": "ChunkShardingSpec",
    f"{_DCP}.filesystem": "_StorageInfo",
    f"{_DCP}.metadata": "BytesStorageMetadata ChunkStorageMetadata Metadata MetadataIndex StorageMeta "
    "TensorProperties TensorStorageMetadata _MEM_FORMAT_ENCODING",
    f"{_DCP}.planner": "BytesIOWriteData SavePlan TensorWriteData WriteItem WriteItemType",
    "torch.distributed.device_mesh": "DeviceMesh",
    "torch.distributed.remote_device": "_remote_device",
    "torch.distributed.tensor": "DTensor",
    "torch.distributed.tensor._dtensor_spec": "DTensorSpec ShardOrderEntry TensorMeta",
    "torch.distributed.tensor.placement_types": "Replicate Shard",
    "accelerate.state": "PartialState",
    "accelerate.utils.dataclasses": "DeepSpeedPlugin DistributedType",
    "deepspeed.runtime.fp16.loss_scaler": "DynamicLossScaler LossScaler",
    "deepspeed.runtime.zero.config": "ZeroStageEnum",
    "deepspeed.utils.tensor_fragment": "fragment_address",
    "megatron.core.dist_checkpointing.strategies.torch": "MCoreMetadata MCoreSavePlan",
    "megatron.core.enums": "ModelType",
    "megatron.core.rerun_state_machine": "RerunDiagnostic RerunMode RerunState",
    "megatron.core.transformer.enums": "AttnBackend CudaGraphModule CudaGraphScope InferenceCudaGraphScope",
    "nanotron.random": "RandomState RandomStates",
    "transformers.integrations.deepspeed": "HfDeepSpeedConfig HfTrainerDeepSpeedConfig",
    "transformers.trainer_pt_utils": "AcceleratorConfig",
    "transformers.trainer_utils": "HubStrategy IntervalStrategy SaveStrategy SchedulerType",
    "transformers.training_args": "OptimizerNames TrainingArguments",
}
STANDARD_NAMES: frozenset[Name] = frozenset(
    [*TENSOR_BUILDERS, *((module, name) for module, names in _BY_MODULE.items() for name in names.split())]
)

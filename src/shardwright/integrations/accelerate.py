"""An `Accelerator` whose `prepare` shards."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any

import accelerate
from accelerate.utils import DistributedType
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwright.comm.control import SyncPoint
from shardwright.comm.meshes import join_world, world_size
from shardwright.errors import ShardingError
from shardwright.integrations.accelerate_state import load_sharded_state, save_sharded_state
from shardwright.integrations.attributes import temporarily
from shardwright.integrations.model_sharder import OPTIONS, ModelSharder
from shardwright.model.other_wrappers import PREPARED, NotForAccelerate
from shardwright.training.accumulation import no_sync
from shardwright.training.data import gather
from shardwright.training.export import on_first_host
from shardwright.utils.trees import leaves

_DDP_TYPES = (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU)


class Accelerator(accelerate.Accelerator):
    """Takes the options of `parallelize` besides its own, and `weights` for a model on `meta`.

    Each rank gets the batches, outputs and gradients that it gets under DDP.
    """

    default_options: Mapping[str, Any] = MappingProxyType({})  # from `shardwright run`

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        options = {name: kwargs.pop(name) for name in OPTIONS if name in kwargs}
        super().__init__(*args, **kwargs)
        self.start_sharding({**self.default_options, **options})

    def start_sharding(self, options: Mapping[str, Any]) -> None:
        if self.distributed_type not in _DDP_TYPES or self.parallelism_config is not None:
            raise ShardingError(
                "Shardwright takes the place of FSDP, DeepSpeed and a parallelism_config. Leave "
                "them out, and give roles=... instead."
            )
        if world_size() != self.num_processes:
            raise ShardingError(
                f"The job has {world_size()} ranks, but accelerate sees {self.num_processes}. On "
                "CPUs, pass cpu=True to Accelerator, or use_cpu=True in the training arguments."
            )
        self.sharder = ModelSharder(options)
        self.sharder.broadcasts_buffers = getattr(self.ddp_handler, "broadcast_buffers", True)

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        prepared = super().prepare(*args, device_placement=device_placement)
        for model in (item for item in args if isinstance(item, nn.Module)):
            _mark_as_prepared(model)
        return prepared

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        if isinstance(mark := vars(model).get(PREPARED), NotForAccelerate):
            vars(model)[PREPARED] = mark.is_prepared
        prepared = super().prepare_model(model, device_placement=False, evaluation_mode=True)
        _mark_as_prepared(model)
        self.shard_model(model, evaluation_mode)
        return prepared

    def shard_model(self, model: nn.Module, evaluation_mode: bool) -> None:
        defaults = {"accumulate": self.gradient_accumulation_steps > 1}
        self.sharder.shard_model(model, self.device, defaults, is_frozen=evaluation_mode)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        self.sharder.weights_option.check_used()
        super().backward(loss, **kwargs)

    def gather(self, *args: Any, **kwargs: Any) -> Any:
        self.sharder.join_ranks()
        return super().gather(*args, **kwargs)

    def reduce(self, *args: Any, **kwargs: Any) -> Any:
        self.sharder.join_ranks()
        return super().reduce(*args, **kwargs)

    def unwrap_model(
        self, model: nn.Module, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True
    ) -> nn.Module:
        """Mixed precision stays, since it was sharded with the model."""
        return super().unwrap_model(model, True, keep_torch_compile)

    @contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        with no_sync(model):
            yield

    def clip_grad_norm_(
        self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2
    ) -> Tensor:
        self.unscale_gradients()
        return gather(nn.utils.clip_grad_norm_(parameters, max_norm, norm_type))

    def wait_for_everyone(self) -> None:
        """Raises on every rank if another rank is saving, or calling the model, instead."""
        if world_size() > 1:
            join_world().sync(SyncPoint.BARRIER)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Tensor]:
        """Every rank calls this, and rank 0 gets the weights."""
        model = self.unwrap_model(model) if unwrap else model
        return on_first_host(model.state_dict(keep_vars=True), self.is_main_process)

    def save(self, obj: Any, *args: Any, **kwargs: Any) -> None:
        """Every rank calls this if `obj` has sharded tensors."""
        if any(isinstance(x, DTensor) for x in leaves([obj])):
            by_node = self.project_configuration.save_on_each_node
            obj = on_first_host(
                obj, self.is_local_main_process if by_node else self.is_main_process
            )
        super().save(obj, *args, **kwargs)

    def save_model(self, model: nn.Module, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        state = self.get_state_dict(model)
        if self.is_main_process:
            with temporarily(self, get_state_dict=lambda _: state):
                super().save_model(model, save_directory, *args, **kwargs)
        self.wait_for_everyone()

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """Each rank writes its own shards of the models and the optimizers."""
        if self.project_configuration.save_on_each_node:
            raise ShardingError(
                "save_state needs one directory that all ranks share. Turn save_on_each_node off."
            )
        with save_sharded_state(self):
            directory = super().save_state(*args, **kwargs)
        self.wait_for_everyone()
        return directory

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        with load_sharded_state(self):
            super().load_state(*args, **{"map_location": "cpu"} | kwargs)


def _mark_as_prepared(model: nn.Module) -> None:
    if world_size() > 1:
        vars(model)[PREPARED] = NotForAccelerate(is_prepared=True)

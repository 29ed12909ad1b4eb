"""Storages, versions, and the parts of a `DTensor`."""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

S = TypeVar("S", bound=Tensor)
# Each makes one call into C++ of what would take an op for each tensor.
concatenate_flat = torch._C._nn.flatten_dense_tensors
concatenate_chunks = torch._chunk_cat
split_flat = torch._C._nn.unflatten_dense_tensors


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def count_storage_users(tensor: Tensor) -> int:
    """Returns how many tensors refer to this tensor's storage, itself included."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1  # `storage` is one user


def owns_storage(tensor: Tensor) -> bool:
    """Whether the tensor covers its storage, and no other tensor refers to that."""
    storage = tensor.untyped_storage()
    is_private = count_storage_users(tensor) <= 1
    # Memory of NumPy, of a file or of other processes is used in ways that are not counted.
    is_foreign = not storage.resizable() or (tensor.is_cpu and storage.is_shared())
    is_covered = tensor.is_contiguous() and 0 < tensor.nbytes == storage.nbytes()
    return is_private and is_covered and not is_foreign


def has_plain_memory(tensor: Tensor) -> bool:
    """Whether a kernel can read the tensor's values from its address and strides alone."""
    return (
        (type(tensor) is Tensor or type(tensor) is torch.nn.Parameter)
        and torch._C._has_storage(tensor)
        and not (tensor.is_neg() or tensor._is_zerotensor())
    )


def generator_id(generator: torch.Generator) -> int:
    """The dispatcher hands over a new Python object for the same generator."""
    return generator._cdata  # type: ignore[attr-defined]


def version(tensor: Tensor) -> int | None:
    """How often the tensor has been written to, if that is being counted."""
    return None if tensor.is_inference() else tensor._version


def list_versions(tensors: Sequence[Tensor]) -> list[int | None]:
    """Returns the `version` of each tensor."""
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:  # an inference tensor has none
        return list(map(version, tensors))


def take_memory(empty: torch.UntypedStorage, full: torch.UntypedStorage) -> None:
    """Moves the contents of one storage to another of size zero."""
    if hasattr(empty, "_swap_data_ptr_"):
        empty._swap_data_ptr_(full)
    else:
        empty.resize_(full.nbytes())
        empty.copy_(full)


def wrapper_like(cls: type[S], like: Tensor, device: torch.device) -> S:
    """An instance of a tensor subclass that has the shape of `like` and no memory of its own."""
    new = Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )
    return with_bits_of(like, new)


def with_bits_of(like: Tensor, new: S) -> S:
    """Copies the flags of a conjugate or negative view."""
    if like.is_conj() or like.is_neg():
        torch._C._set_conj(new, like.is_conj())
        torch._C._set_neg(new, like.is_neg())
    return new


def local_tensor(tensor: DTensor) -> Tensor:
    """This rank's shard, outside autograd."""
    return tensor._local_tensor


def piece_of(item: Any) -> Any:
    """As `local_tensor`, but all else is returned as it is."""
    return item._local_tensor if isinstance(item, DTensor) else item


def shares_shard(one: Tensor, other: Tensor) -> bool:
    return storage_id(piece_of(one)) == storage_id(piece_of(other))


def waited(x: Tensor) -> Tensor:
    """A plain tensor for the result of one of torch's functional collectives."""
    return x.wait() if isinstance(x, AsyncCollectiveTensor) else x


def set_spec(target: DTensor, spec: DTensorSpec) -> None:
    target._spec = spec


def set_shard(target: DTensor, shard: Tensor, spec: DTensorSpec) -> None:
    target._local_tensor, target._spec = shard, spec


def dtensor_spec(tensor: DTensor) -> DTensorSpec:
    return tensor._spec


def new_spec(
    mesh: DeviceMesh,
    placements: tuple[Placement, ...],
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
) -> DTensorSpec:
    return DTensorSpec(mesh, placements, TensorMeta(shape, strides, dtype))


def wrap_dtensor(cls: type[S], shard: Tensor, spec: DTensorSpec) -> S:
    """Several times quicker than `DTensor.from_local`, which matters once per gradient."""
    return DTensor.__new__(cls, shard, spec, requires_grad=False)  # type: ignore[arg-type, return-value]


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copies, and converts dtypes, in few kernels."""
    if targets:
        torch._foreach_copy_(targets, sources)


def scale_all(tensors: list[Tensor], factor: Tensor | float) -> None:
    """In place, in few kernels."""
    if tensors:
        torch._foreach_mul_(tensors, factor)

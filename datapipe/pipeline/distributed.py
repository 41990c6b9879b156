"""This process's rank, a seed that all ranks share, and trainers that do not shard our batches.

Only libraries that the program has imported are consulted, and no process group is started.
"""

import functools
import hashlib
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from datapipe.core.errors import DataError
from datapipe.core.validation import validate_integer
from datapipe.devices.cpu import thread_pool
from datapipe.pipeline.epoch import Shard

_LIGHTNING_MODULES = "lightning", "lightning_fabric", "pytorch_lightning"


class _ProcessGroup(NamedTuple):
    shard: Shard
    all_gather: Callable[[Sequence[int]], Any]  # Returns each rank's uint64 values.


def _find_torch_group() -> _ProcessGroup | None:
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return None
    shard = Shard(distributed.get_rank(), distributed.get_world_size())
    return _ProcessGroup(shard, functools.partial(_gather_with_torch, distributed))


def _gather_with_torch(distributed: Any, values: Sequence[int]) -> Any:
    gathered = [None] * distributed.get_world_size()
    # NCCL would stage the objects on the current GPU, which is the same one on every rank until
    # the program calls `set_device`. Gloo requires no device.
    requires_gloo = distributed.get_backend() == "nccl" and distributed.is_gloo_available()
    group = distributed.new_group(backend="gloo") if requires_gloo else None
    distributed.all_gather_object(gathered, values, group)
    if requires_gloo:
        distributed.destroy_process_group(group)
    return gathered


def _find_jax_group() -> _ProcessGroup | None:
    if not ((jax := sys.modules.get("jax")) and jax.distributed.is_initialized()):
        return None
    from jax.experimental.multihost_utils import process_allgather

    def gather_words(values: Sequence[int]) -> Any:  # JAX would narrow 64-bit values.
        words = process_allgather(np.array(values, np.uint64).view(np.uint32))
        return np.array(words).view(np.uint64).tolist()

    return _ProcessGroup(Shard(jax.process_index(), jax.process_count()), gather_words)


def find_shard(rank: int | None, world_size: int | None) -> Shard:
    """Return the given shard, else the process group's, else that of RANK and WORLD_SIZE."""
    if (rank is None) != (world_size is None):
        raise TypeError(f"pass both rank and world_size, or neither, got {rank} and {world_size}")
    if rank is None:
        if group := _find_torch_group() or _find_jax_group():
            return group.shard
        texts = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
        if texts[1] in (None, "", "1"):
            return Shard()
        if not all(text and text.isdecimal() for text in texts):
            raise ValueError(
                f"RANK and WORLD_SIZE must be integers, got {texts[0]!r} and {texts[1]!r}"
            )
        rank, world_size = (int(text or 0) for text in texts)
    world_size = validate_integer("world_size", world_size, 1, 2**31)
    return Shard(validate_integer("rank", rank, 0, world_size - 1), world_size)


def synchronize_seed(shard: Shard, seed: int, is_generated: bool, fingerprint: object) -> int:
    """Return rank 0's seed, if there is a process group. Every rank of it must call this."""
    import socket

    if shard.world_size == 1:
        return seed
    group = _find_torch_group() or _find_jax_group()
    if group is None or group.shard != shard:
        if is_generated:
            raise ValueError(
                "each rank would shuffle with a different seed: pass seed= to the data set, "
                "or start the process group before shard()"
            )
        return seed
    digests = [_hash_value(fingerprint), _hash_value(socket.gethostname())]
    gathered = group.all_gather([seed, int(is_generated), *digests])
    seeds, are_generated, fingerprints, hosts = zip(*gathered, strict=True)
    if len(set(fingerprints)) > 1:
        raise DataError(
            "the ranks hold different data sets, so their shards would not partition one"
        )
    if len(set(seeds)) > 1 and not all(are_generated):
        raise ValueError(
            f"the ranks split one order, so they must have one seed, got {list(seeds)}"
        )
    thread_pool.set_local_rank_count(hosts.count(digests[-1]))
    return int(seeds[0])


def _hash_value(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=8).digest())


def _find_trainer() -> tuple[str, int] | None:
    """Return the name and the process count of a trainer that may be running."""
    accelerate = sys.modules.get("accelerate.state")
    # Constructing a PartialState would start a process group if there is none.
    if accelerate and (count := accelerate.PartialState._shared_state.get("num_processes")):
        return "Accelerate", count
    group = _find_torch_group() if any(map(sys.modules.get, _LIGHTNING_MODULES)) else None
    return group and ("Lightning", group.shard.world_size)


def check_unsharded_pass(is_shuffled: bool, is_evaluation_set: bool) -> None:
    """Raise `RuntimeError` if several processes would each train on the whole data set.

    Accelerate and Lightning shard a `DataLoader`, but pass any other iterable through unchanged.
    """
    name, process_count = _find_trainer() or ("", 1)
    if process_count == 1:
        return
    if is_shuffled or (sys.modules["torch"].is_grad_enabled() and not is_evaluation_set):
        raise RuntimeError(
            f"{name} does not shard datapipe's batches, so each of the {process_count} processes "
            "would train on all samples. Once the processes have started, use "
            "data.shard().batches(...), or data.shard(0, 1) if this process should get them all"
        )

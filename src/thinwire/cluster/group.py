"""The processes of a run, and the raw collectives between them."""

import atexit
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from thinwire.cluster import torchrun
from thinwire.errors import InputError, PeerError

Result = TypeVar("Result")

DEFAULT_TIMEOUT = 300.0
CPU = torch.device("cpu")
# Tags, so that ranks that are out of step never take one kind of message for another. Those of `swap` have 0.
GATHER, DEAL = 1, 2


@dataclass(frozen=True)
class Group:
    """`size` processes, of which this is number `rank`. The default is one process alone."""

    rank: int = 0
    size: int = 1
    handle: Any = None
    device: torch.device = CPU

    def sum_(self, tensor: Tensor) -> Tensor:
        """Sum in place. Every process gets the same bits."""
        if self.size > 1:
            with self._carrying(tensor) as carried:
                dist.all_reduce(carried, group=self.handle)
        return tensor

    def broadcast_(self, tensor: Tensor, source: int = 0) -> Tensor:
        if self.size > 1:
            with self._carrying(tensor) as carried:
                dist.broadcast(carried, group=self.handle, group_src=source)
        return tensor

    def gather(self, rows: Tensor) -> Tensor:
        """Every process's rows, in rank order. All must bring the same shape."""
        return self.gather_later(rows)()

    def gather_later(self, rows: Tensor) -> Callable[[], Tensor]:
        """Start a `gather`, and return the call that waits for it. Leave `rows` alone until then."""
        return self.deal_later(rows, None, [len(rows)] * self.size)

    def deal_later(self, rows: Tensor, sent: list[int] | None, expected: list[int]) -> Callable[[], Tensor]:
        """Start sending so many of the rows to each process in turn, or with None all of them to each.

        The returned call waits for the expected ones.
        """
        if self.size == 1:
            return lambda: rows
        dealt = rows.new_empty((sum(expected), *rows.shape[1:]), device=self.device)
        with self._carrying(dealt):
            parts, own = list(dealt.split(expected)), rows.to(self.device).contiguous()
            if self.device.type == "cpu":
                outgoing, tag = ([own] * self.size, GATHER) if sent is None else (own.split(sent), DEAL)
                works = self._point_to_point(outgoing, parts, tag)
            elif sent is None:
                works = [dist.all_gather(parts, own, group=self.handle, async_op=True)]
            else:
                works = [dist.all_to_all_single(dealt, own, expected, sent, group=self.handle, async_op=True)]
        return partial(self._arrival, works, dealt, rows.device)

    def collect(self, tensor: Tensor) -> list[Tensor]:
        """Every process's tensor on rank 0's CPU, and an empty list elsewhere."""
        if self.size == 1:
            return [tensor.to(CPU, copy=True)]
        with self._carrying(tensor) as carried:
            parts = [torch.empty_like(carried) for _ in range(self.size)] if self.rank == 0 else None
            dist.gather(carried, parts, group=self.handle, group_dst=0)
        return [part.cpu() for part in parts or ()]

    def swap(self, sends: Sequence[tuple[int, Tensor]], receives: Sequence[tuple[int, Tensor]]) -> None:
        """Send tensors to these ranks and fill others from those, all at once. A pair's messages keep their order."""
        if not sends and not receives:
            return
        with ExitStack() as carriers:
            outgoing = [(dist.isend, rank, tensor.to(self.device).contiguous()) for rank, tensor in sends]
            incoming = [(dist.irecv, rank, carriers.enter_context(self._carrying(t))) for rank, t in receives]
            carriers.enter_context(self._carrying(torch.empty(0, device=self.device)))  # a sender can lose a peer too
            transfers = [dist.P2POp(op, t, group=self.handle, group_peer=rank) for op, rank, t in outgoing + incoming]
            for request in dist.batch_isend_irecv(transfers):
                request.wait()

    def share(self, value: Any) -> list[Any]:
        """Every process's value, in rank order. It travels as JSON, so nothing is unpickled."""
        text = json.dumps(value).encode()
        lengths = self.gather(torch.tensor([len(text)])).tolist()
        padded = torch.frombuffer(bytearray(text.ljust(max(lengths))), dtype=torch.uint8)
        return [json.loads(row.numpy().tobytes()) for row in self.gather(padded[None])]

    def require_same(self, facts: Mapping[str, Any]) -> None:
        """Raise the same error everywhere if any of these facts differs between processes."""
        first, *others = self.share(facts)
        for rank, theirs in enumerate(others, start=1):
            differences = [
                f"{name} is {first.get(name)!r} on rank 0 but {theirs.get(name)!r} on rank {rank}"
                for name in first | theirs
                if first.get(name) != theirs.get(name)
            ]
            if differences:
                raise InputError(f"The ranks differ: {'; '.join(differences[:5])}. Give all ranks the same.")

    def together(self, work: Callable[[], Result]) -> Result:
        """Run `work`, which must not communicate. If it refuses its input anywhere, raise that everywhere."""
        if self.size == 1:
            return work()
        complaint = None
        try:
            result = work()
        except InputError as error:
            complaint = str(error)
        for text in self.share(complaint):
            if text is not None:
                raise InputError(text)
        return result

    def _point_to_point(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor], tag: int) -> list[Any]:
        """In one trip, where gloo's all-gather takes n − 1.

        Receives go first, since each sends a note that it is ready, and behind a message that note would make the
        two directions take turns.
        """
        others = [(self.rank + shift) % self.size for shift in range(1, self.size)]
        works = [dist.irecv(incoming[rank], group=self.handle, group_src=rank, tag=tag) for rank in others]
        works += [dist.isend(outgoing[rank], group=self.handle, group_dst=rank, tag=tag) for rank in others]
        incoming[self.rank].copy_(outgoing[self.rank])
        return works

    def _arrival(self, works: list[Any], result: Tensor, device: torch.device) -> Tensor:
        with self._carrying(result):
            for work in works:
                work.wait()
        return result.to(device)

    @contextmanager
    def _carrying(self, tensor: Tensor) -> Iterator[Tensor]:
        """The tensor as the backend needs it, with a lost peer put in the user's terms."""
        carried = tensor.to(self.device).contiguous()
        try:
            yield carried
        except RuntimeError as error:
            raise PeerError(
                f"Rank {self.rank} waited in vain for another rank. That rank failed, stopped answering, or "
                "ran out of batches: every rank must take the same number of steps. If it is only slow, "
                f"raise `timeout`. The backend said: {str(error).splitlines()[0]}"
            ) from error
        if carried is not tensor:
            tensor.copy_(carried)


def join(device: torch.device = CPU, timeout: float = DEFAULT_TIMEOUT, handle: Any = None) -> Group:
    """The group of this process: `handle`, or all that torchrun or `launch` started, or this one alone."""
    if handle is None:
        try:
            if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", "1")) > 1:
                _initialise(device, timeout)
            if not dist.is_initialized() or dist.get_world_size() == 1:
                return Group()
            handle = _private_handle(_backend(device), timeout)
        except RuntimeError as error:
            raise PeerError(
                "The ranks could not all meet. Check that each has started, and that GLOO_SOCKET_IFNAME or "
                "NCCL_SOCKET_IFNAME names an interface that the others can reach. If one is only slow, raise "
                f"`timeout`. The backend said: {str(error).splitlines()[0]}"
            ) from error
    carrier = device if "nccl" in dist.get_backend(handle) and device.type == "cuda" else CPU
    return Group(dist.get_rank(handle), dist.get_world_size(handle), handle, carrier)


def _backend(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"


def _initialise(device: torch.device, timeout: float) -> None:
    rank, size, wait = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), timedelta(seconds=timeout)
    store: dist.Store | None = None
    if path := os.environ.get("THINWIRE_STORE"):  # `launch` meets in a file, since TCPStore listens on every interface
        store = dist.FileStore(path, size)
        store.set_timeout(wait)
    elif torchrun.may_restart():
        store = torchrun.fresh_store(rank, size, wait)
    dist.init_process_group(_backend(device), store=store, rank=rank, world_size=size, timeout=wait)
    atexit.register(_leave)


def _leave() -> None:
    _handles.clear()
    if dist.is_initialized():
        dist.destroy_process_group()


_handles: dict[tuple[Any, str, float], Any] = {}


def _private_handle(backend: str, timeout: float) -> Any:
    """A group of our own has our timeout, and never pairs our messages with the user's collectives."""
    key = (dist.group.WORLD, backend, timeout)
    if key not in _handles:
        _handles[key] = dist.new_group(backend=backend, timeout=timedelta(seconds=timeout))
    return _handles[key]

"""Ranks that share a host, acting as one process towards the other hosts."""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta

import torch.distributed as dist
from torch import Tensor

from thinwire.cluster.group import Group
from thinwire.errors import InputError


@dataclass(frozen=True)
class Hosts(Group):
    """`rank` and `size` count hosts. A host's first rank alone uses the slow link, and hands on what arrives."""

    within: Group = field(default_factory=Group)

    def sum_(self, tensor: Tensor) -> Tensor:
        return self.within.broadcast_(super().sum_(tensor) if self.within.rank == 0 else tensor)

    def broadcast_(self, tensor: Tensor, source: int = 0) -> Tensor:
        return self.within.broadcast_(super().broadcast_(tensor, source) if self.within.rank == 0 else tensor)

    def deal_later(self, rows: Tensor, sent: list[int] | None, expected: list[int]) -> Callable[[], Tensor]:
        if self.within.rank:
            return lambda: self.within.broadcast_(rows.new_empty((sum(expected), *rows.shape[1:])))
        arrival = super().deal_later(rows, sent, expected)
        return lambda: self.within.broadcast_(arrival())

    def collect(self, tensor: Tensor) -> list[Tensor]:
        return super().collect(tensor) if self.within.rank == 0 else []


def by_host(group: Group, timeout: float) -> tuple[Hosts, list[list[int]]]:
    """The group's hosts, as torchrun's nodes or else by name, and the ranks on each."""
    if group.size == 1:
        return Hosts(), [[0]]
    if group.size != dist.get_world_size():
        raise InputError("dense_within_host needs all ranks. Drop it, or drop process_group.")
    names = group.share(os.environ.get("GROUP_RANK", socket.gethostname()))
    members = [[rank for rank, name in enumerate(names) if name == host] for host in dict.fromkeys(names)]
    # Every rank must take part in making every group.
    backend, wait = dist.get_backend(group.handle), timedelta(seconds=timeout)
    handles = [dist.new_group(ranks, wait, backend) for ranks in (*members, [ranks[0] for ranks in members])]
    host = next(number for number, ranks in enumerate(members) if group.rank in ranks)
    within = Group(members[host].index(group.rank), len(members[host]), handles[host], group.device)
    return Hosts(host, len(members), handles[-1], group.device, within), members

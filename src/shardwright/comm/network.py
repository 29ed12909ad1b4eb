"""Which network interface gloo uses.

Left alone, gloo listens on the address that the hostname resolves to. On many machines that is
loopback, which no other host can reach.
"""

import ipaddress
import os
import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, TypedDict

import torch.distributed as dist

from shardwright.comm.rendezvous import Rendezvous
from shardwright.errors import ShardingError

_INTERFACE = "GLOO_SOCKET_IFNAME"
_LAZY = "TORCH_GLOO_LAZY_INIT"


class _Host(TypedDict):
    name: str
    address: str | None  # its own, on the route to the store
    fault: str | None


class Network(NamedTuple):
    """The interface that gloo should use, and how ranks are spread over hosts."""

    interface: str | None = None  # None leaves the choice to gloo
    ranks_per_node: int | None = None  # the most members on one host

    @classmethod
    def find(cls, ranks: Rendezvous) -> "Network":
        """All members call this."""
        chosen, interfaces = os.environ.get(_INTERFACE), [name for _, name in socket.if_nameindex()]
        own = _Host(name=socket.gethostname(), address=None, fault=None)
        if store_host := _host_of(ranks.store):
            own["address"] = _address_toward(store_host)
        wanted = {name.partition(":")[0] for name in (chosen or "").split(",") if name}
        if not wanted <= set(interfaces):
            own["fault"] = (
                f"{_INTERFACE} is {chosen!r}, but {own['name']} has only {', '.join(interfaces)}."
            )
        target, ranks_per_node = ranks.decide("a network interface", own, _choose_targets)
        if not chosen and target:
            chosen = _interface_with(_address_toward(target))
        return cls(chosen or None, ranks_per_node)

    @contextmanager
    def connecting(self, lazily: bool = False) -> Iterator[None]:
        """For making gloo groups, which take these settings from the environment only."""
        wanted = {_INTERFACE: self.interface, _LAZY: "1" if lazily else None}
        added = {name: text for name, text in wanted.items() if text and not os.environ.get(name)}
        os.environ.update(added)
        try:
            yield
        except RuntimeError as error:
            used = f"the interface {self.interface}" if self.interface else "its hostname's address"
            raise ShardingError(
                f"gloo could not connect {socket.gethostname()} to the other ranks through {used}. "
                f"Unless one of them has ended, set {_INTERFACE} on each host to an interface that "
                f"the others can reach, and allow TCP between them on all ports. ({error})"
            ) from error
        finally:
            for name in added:
                del os.environ[name]


def _choose_targets(hosts: list[_Host]) -> list[tuple[str | None, int]]:
    """For each rank, an address such that the route to it leaves by the right interface."""
    for host in hosts:
        if host["fault"]:
            raise ShardingError(host["fault"])
    sizes = Counter(host["name"] for host in hosts)
    outward = [
        address if address and not ipaddress.ip_address(address).is_loopback else None
        for address in (host["address"] for host in hosts)
    ]
    # The store's own host may reach it through loopback, and then aims at another host instead.
    fallback = next(filter(None, outward), hosts[0]["address"] if len(sizes) == 1 else None)
    most = max(sizes.values())
    return [(address or fallback, most) for address in outward]


def _host_of(store: dist.Store) -> str | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else None


def _interface_with(address: str | None) -> str | None:
    import psutil

    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return name
    return None


def _address_toward(host: str) -> str | None:
    """Connecting a datagram socket sends nothing: it only asks the kernel for the route."""
    with suppress(OSError):
        # IPv4 first, as gloo takes that address of an interface that has both.
        for family, kind, _, _, address in sorted(
            socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM), key=lambda entry: entry[0]
        ):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                return probe.getsockname()[0].partition("%")[0]
    return None

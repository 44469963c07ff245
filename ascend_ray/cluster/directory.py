"""Where gateways find a pool's replicas. It is in Ray's own store, so it outlives any process of ours."""

import itertools

import msgspec
import ray
from ray._private import state
from ray.experimental import internal_kv

from ascend_ray.protocol.events import EngineInfo
from ascend_ray.transport.sockets import Endpoint

_NAMESPACE = b"ascend-ray"


class ReplicaEntry(msgspec.Struct, frozen=True):
    id: str
    actor: str
    number: int
    endpoint: Endpoint


class Directory(msgspec.Struct, frozen=True):
    name: str

    def enter(self, replica_id: str, endpoint: Endpoint) -> ReplicaEntry:
        """Under the lowest number that no living replica has, so that metrics keep their labels."""
        actor = ray.get_runtime_context().get_actor_id() or ""
        for number in itertools.count():
            key, entry = f"replica/{number}", ReplicaEntry(replica_id, actor, number, endpoint)
            if self._put(key, entry, overwrite=False):
                break
            holder = msgspec.msgpack.decode(self._get(key), type=ReplicaEntry)
            if is_dead(holder) and self._put(f"heir/{holder.actor}", actor, overwrite=False):
                self._put(key, entry)
                break
        return entry

    def entries(self) -> list[ReplicaEntry]:
        """Dead replicas stay listed until their numbers are taken."""
        values = map(self._get, (f"replica/{number}" for number in itertools.count()))
        return [msgspec.msgpack.decode(value, type=ReplicaEntry) for value in itertools.takewhile(bool, values)]

    def describe(self, info: EngineInfo) -> None:
        self._put("info", info)

    def description(self) -> EngineInfo | None:
        """Of the latest replica, even if the pool has since scaled to zero."""
        return msgspec.msgpack.decode(value, type=EngineInfo) if (value := self._get("info")) else None

    def erase(self) -> None:
        internal_kv._internal_kv_del(f"{self.name}/", del_by_prefix=True, namespace=_NAMESPACE)

    def _put(self, key: str, value: object, *, overwrite: bool = True) -> bool:
        """Whether the key was new."""
        data = msgspec.msgpack.encode(value)
        return not internal_kv._internal_kv_put(f"{self.name}/{key}", data, overwrite, namespace=_NAMESPACE)

    def _get(self, key: str) -> bytes:
        return internal_kv._internal_kv_get(f"{self.name}/{key}", namespace=_NAMESPACE)


def is_dead(entry: ReplicaEntry) -> bool:
    return bool(state.actors(entry.actor).get("State", "DEAD") == "DEAD")

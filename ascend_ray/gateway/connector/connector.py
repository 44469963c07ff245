"""What the two roles share: their place in the gateway, and the port at which the other calls."""

import asyncio
import errno
import socket
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Iterator, Sequence
from typing import Any

from ascend_ray.config.nodes import TOKEN_VARIABLE
from ascend_ray.config.topology import ServedModel
from ascend_ray.console import log
from ascend_ray.errors import UserError
from ascend_ray.gateway.connector.addresses import Signer
from ascend_ray.gateway.connector.params import KVTransferParams
from ascend_ray.gateway.requests.engine_prompt import EnginePrompt
from ascend_ray.gateway.routing.routed_request import RoutedRequest
from ascend_ray.host import network
from ascend_ray.protocol.events import EngineInfo
from ascend_ray.transport import sockets, streams


class Connector(ABC):
    """Lives on its gateway's event loop."""

    def __init__(self, model: ServedModel, info: EngineInfo) -> None:
        config, rules = model.kv_transfer, model.pools[-1].transfer
        assert config and rules and rules.host is not None
        self.config, self._timeout, self._api_host = config, rules.timeout, rules.host
        # As in vllm-ascend, the commands of a group name the same port, and each adds its first rank.
        self._wanted_port = config.port and config.port + (model.node.first_rank if model.node else 0)
        self._cache_terms = info.cache_terms
        self._signer = Signer()
        self._tasks: set[asyncio.Task[None]] = set()
        self.address = ""  # signed, once it listens
        if not self._signer.is_shared:
            log.warning(
                "Caches go only between this user's servers on this host. For other hosts, set %s to the same "
                "secret for every prefill and decode server",
                TOKEN_VARIABLE,
            )

    @abstractmethod
    def is_meant(self, params: KVTransferParams) -> bool:
        """Whether they ask for this role."""

    def adapt(self, prompts: Sequence[EnginePrompt], params: KVTransferParams | None) -> Sequence[EnginePrompt]:
        return prompts

    @abstractmethod
    def attach(
        self, routed: list[RoutedRequest], params: KVTransferParams | None, request_id: str
    ) -> dict[str, Any] | None:
        """Called for every request, before it is submitted. Returns the reply's `kv_transfer_params`."""

    @abstractmethod
    async def _answer(self, stream: streams.MessageStream) -> None: ...

    def _listen(self, peer: str) -> None:
        host = network.reachable_address(self._api_host)
        port = self._open_port(host)
        self._endpoint = own = self._signer.endpoint(host, port.getsockname()[1])
        self.address = self._signer.sign(self.config.role, self.config.engine_id, own.host, own.port)
        self._spawn(streams.serve(port, own.secret, self._answer, peer, self._timeout))
        log.info("Transfer: a %s replica, which %s calls at %s", self.config.role, peer, own)

    def _open_port(self, host: str) -> socket.socket:
        try:
            return sockets.open_port(host, self._wanted_port)
        except (OSError, OverflowError) as error:
            if isinstance(error, OSError) and error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise UserError(f"cannot listen on {host} for caches: {error.strerror}; set VLLM_HOST_IP") from None
            log.warning("kv_port %d is not free, so another is used; requests say which", self._wanted_port)
            return sockets.open_port(host)

    def _params(self, transfer_id: str) -> dict[str, Any]:
        """For the other server. The plain host and port are only for a proxy's log, and no server reads them."""
        return {
            "do_remote_decode": self.config.role == "decode",
            "do_remote_prefill": self.config.role == "prefill",
            "remote_engine_id": self.address,
            "remote_host": self._endpoint.host,
            "remote_port": self._endpoint.port,
            "transfer_id": transfer_id,
        }

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)


def by_prompt(routed: list[RoutedRequest]) -> Iterator[tuple[int, RoutedRequest]]:
    """Each with the number of its prompt."""
    prompt = -1
    for each in routed:
        prompt += not each.request.choice
        yield prompt, each

"""The variables that HCCL and torch_npu's ProcessGroupHCCL read: our defaults, and the settings that do harm."""

import ipaddress
import os
from collections.abc import Mapping

from ascend_ray.errors import UserError

BUFFER_SIZE = "HCCL_BUFFSIZE"
DEFAULT_BUFFER_MB = 200
# Our groups stand alone, so torch_npu takes each for the whole world that these describe. They lack HCCL's prefix.
WORLD_VARIABLES = ("RANK_TABLE_FILE", "RANK")

_BLOCKING_WAIT = ("TORCH_HCCL_BLOCKING_WAIT", "HCCL_BLOCKING_WAIT")
_ERROR_HANDLING = ("TORCH_HCCL_ASYNC_ERROR_HANDLING", "HCCL_ASYNC_ERROR_HANDLING")
_ONLY_ON_EACH_RANK = ("TORCH_HCCL_DESYNC_DEBUG", "HCCL_DESYNC_DEBUG", "TORCH_HCCL_DUMP_ON_TIMEOUT")
_FIRST_QUIET_PORT = 61000  # Linux gives out ports up to 60999, and HCCL's own choice is from 60000


def defaults(
    users: Mapping[str, str], *, is_310p: bool | None, address: str | None, several_communicators: bool, pairs: bool
) -> dict[str, str]:
    """`users` is the environment without our defaults. `pairs` tells that caches may travel by HCCL."""
    values = {
        "HCCL_CONNECT_TIMEOUT": "600",  # ranks can open their cards minutes apart
        "P2P_HCCL_BUFFSIZE": "0",  # or the first send would make a second communicator, without the group's options
    }
    if pairs and users.keys().isdisjoint(_ERROR_HANDLING):  # the watchdog would end a rank whose peer has died
        values[_ERROR_HANDLING[0]] = "0"
    if is_310p is False and not _runs_several(users, several_communicators, pairs):
        values["HCCL_OP_EXPANSION_MODE"] = "AIV"
    if is_310p:  # it cannot leave the choice of ports to the system
        values["HCCL_IF_BASE_PORT"] = str(_FIRST_QUIET_PORT)
    elif is_310p is False and "HCCL_IF_BASE_PORT" not in users:  # which this would override
        values["HCCL_HOST_SOCKET_PORT_RANGE"] = "auto"
    if address and _reaches_other_hosts(address) and "HCCL_SOCKET_IFNAME" not in users:  # likewise
        values["HCCL_IF_IP"] = address
    return values


def notices(
    users: Mapping[str, str], *, is_310p: bool | None = None, several_communicators: bool = False, pairs: bool = False
) -> list[str]:
    """About the user's settings, each with its fix. `doctor` needs only the first argument."""
    found = []
    if users.get("RANK_TABLE_FILE"):
        found.append("RANK_TABLE_FILE is ignored, since ranks find each other through their engine; unset it")
    if users.get("HCCL_OP_EXPANSION_MODE") == "AIV" and (is_310p or _runs_several(users, several_communicators, pairs)):
        reason = "a 310P does not have that mode" if is_310p else "several communicators cannot use it at once"
        found.append(f"HCCL_OP_EXPANSION_MODE=AIV may make collectives fail or hang, as {reason}; unset it")
    if _is_on(users, "P2P_HCCL_BUFFSIZE"):
        found.append("P2P_HCCL_BUFFSIZE makes each send need a second communicator, without our options; unset it")
    if pairs:
        found += [
            f"{name} ends this replica when a peer in the other pool is lost; unset it"
            for name in _ERROR_HANDLING
            if _is_on(users, name)
        ]
    return found + [
        f"{name} sees only its own rank, since ranks share no store once they run"
        for name in _ONLY_ON_EACH_RANK
        if _is_on(users, name)
    ]


def capture_notices() -> list[str]:
    return [f"{name} prevents graph capture; unset it" for name in _BLOCKING_WAIT if _is_on(os.environ, name)]


def forget_the_world() -> None:
    """Before each group is made."""
    for name in WORLD_VARIABLES:
        os.environ.pop(name, None)


def buffer_mb(variables: Mapping[str, str]) -> int:
    text = variables.get(BUFFER_SIZE, str(DEFAULT_BUFFER_MB)).strip()
    if not (text.isascii() and text.isdigit() and int(text)):
        raise UserError(f"{BUFFER_SIZE} is {text!r}; give a whole number of MB, or unset it")
    return int(text)


def wants_hierarchy() -> bool:
    """By these, MC2 on an A2 sends a token across nodes once, and then within the node."""
    return os.environ.get("HCCL_INTRA_PCIE_ENABLE") == "1" and os.environ.get("HCCL_INTRA_ROCE_ENABLE") == "0"


def _runs_several(users: Mapping[str, str], several_communicators: bool, pairs: bool) -> bool:
    """A pair keeps out of AIV mode by its options, which a second communicator would not have."""
    return several_communicators or (pairs and _is_on(users, "P2P_HCCL_BUFFSIZE"))


def _is_on(variables: Mapping[str, str], name: str) -> bool:
    return variables.get(name, "").strip().lower() not in ("", "0", "n", "no", "f", "false")


def _reaches_other_hosts(address: str) -> bool:
    try:
        ip = ipaddress.ip_address(address)
    except ValueError:  # HCCL takes no host names
        return False
    return not (ip.is_loopback or ip.is_unspecified)

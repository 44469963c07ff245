"""What a replica does when prefill and decode have pools of their own."""

from typing import Literal

from msgspec import Struct

Role = Literal["both", "prefill", "decode"]


class TransferRules(Struct, frozen=True):
    role: Role
    threshold: int  # the fewest uncached tokens that are worth a transfer
    timeout: float
    may_use_hccl: bool = False
    host: str | None = None  # its --host, if the other side is another server

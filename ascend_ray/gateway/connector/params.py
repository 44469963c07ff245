"""A request's `kv_transfer_params`. Proxies pass on more keys than these, which describe vLLM's own transports."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ascend_ray.errors import RequestError

FIELD = "kv_transfer_params"
_Text = Annotated[str, Meta(max_length=1024)]


class KVTransferParams(Struct):
    do_remote_decode: bool | None = None
    do_remote_prefill: bool | None = None
    remote_engine_id: _Text | None = None  # the other server's signed address, since every proxy passes this key on
    transfer_id: Annotated[str, Meta(max_length=128)] | None = None
    metaserver: _Text | None = None  # of a layerwise proxy
    prompt_name: str = ""  # not the client's: how that proxy knows a prompt, from its `request_id` and `number`


def read_params(given: dict[str, Any], prompt_name: str) -> KVTransferParams:
    try:
        params = msgspec.convert(given | {"prompt_name": prompt_name}, KVTransferParams)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise RequestError(f"{FIELD}: {error}", FIELD) from None
    if params.do_remote_decode and params.do_remote_prefill:
        raise RequestError(f"{FIELD}: only one of do_remote_decode and do_remote_prefill can be true", FIELD)
    return params

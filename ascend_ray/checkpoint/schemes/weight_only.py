"""The descriptions of GPTQ and AWQ: one scheme for the layers' projections, and exceptions."""

import re
from typing import Any

from ascend_ray.checkpoint.schemes.base import Quantisation, Scheme
from ascend_ray.errors import UserError

_PROJECTIONS = re.compile(r"(?!.*(embed_tokens|lm_head|[._]gate)$)")


def read_gptq(described: dict[str, Any]) -> Quantisation:
    layout = str(described.get("checkpoint_format") or described.get("format") or "gptq").lower()
    if described.get("is_marlin_format") or layout not in ("gptq", "gptq_v2"):
        raise UserError(f"its GPTQ weights are packed for {'marlin' if layout == 'gptq' else layout}")
    if (word := described.get("pack_dtype", "int32")) != "int32":
        raise UserError(f"its GPTQ weights are packed in {word}")
    found = Quantisation("gptq", "gptq" if layout == "gptq" else "gptq_v2", default=_gptq_scheme(described))
    for pattern, changes in (described.get("dynamic") or {}).items():
        scheme = None if pattern.startswith("-:") else _gptq_scheme(described | changes)
        found.patterns.append((re.compile(re.sub(r"^[-+]:", "", pattern)), scheme))
    found.patterns.append((_PROJECTIONS, found.default))
    found.modules |= {"lm_head": found.default} if described.get("lm_head") else {}
    return found


def read_awq(described: dict[str, Any]) -> Quantisation:
    if (version := str(described.get("version") or described.get("format") or "gemm").lower()) != "gemm":
        raise UserError(f"its AWQ weights are packed for {version}, not gemm")
    if not (bits := described.get("bits") or described.get("w_bit")):
        raise UserError("it is quantised as AWQ, but does not say to how many bits")
    if bits != 4:
        raise UserError(f"its AWQ weights have {bits} bits")
    if not (group := described.get("group_size") or described.get("q_group_size")):
        raise UserError("its AWQ group_size is 0 or missing, and must be a number of columns, or -1 for whole rows")
    scheme = Scheme(4, max(0, group), "float", symmetric=not described.get("zero_point", True))
    found = Quantisation("awq", "awq", default=scheme)
    found.patterns += [
        (re.compile(rf"(.*\.)?{re.escape(name)}(\.|$)"), None) for name in described.get("modules_to_not_convert") or ()
    ]
    found.patterns.append((_PROJECTIONS, scheme))
    return found


def _gptq_scheme(described: dict[str, Any]) -> Scheme:
    bits, group = described["bits"], max(0, described["group_size"])
    if bits not in (4, 8):
        raise UserError(f"its GPTQ weights have {bits} bits")
    if group and described.get("desc_act") and not described.get("static_groups"):
        raise UserError("its GPTQ groups are reordered (act-order, desc_act); use a checkpoint with desc_act false")
    return Scheme(int(bits), group, "float", symmetric=described.get("sym", True))

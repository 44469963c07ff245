"""Top-k and top-p filtering."""

import torch
from torch import Tensor

from ascend_ray.backends.emulator.limits import FLOATS, check, check_range, require
from ascend_ray.backends.emulator.registry import A2, kernel


@kernel(A2)
def npu_top_k_top_p(logits: Tensor, p: Tensor | None = None, k: Tensor | None = None) -> Tensor:
    rows, vocabulary = check("logits", logits, FLOATS, (None, None)).shape
    require(p is not None or k is not None, "p or k is required")
    rising, order = logits.float().sort(dim=-1, stable=True)
    if k is not None:
        check_range("k", check("k", k, torch.int32, (rows,)), 1, min(1024, vocabulary))
        rising = rising.masked_fill(rising < rising.gather(1, vocabulary - k.long()[:, None]), -torch.inf)
    if p is not None:
        check_range("p", check("p", p, logits.dtype, (rows,)), 0, 1)
        dropped = rising.softmax(-1).cumsum(-1) <= 1 - p.float()[:, None]
        dropped[:, -1] = False
        rising = rising.masked_fill(dropped, -torch.inf)
    return torch.empty(rows, vocabulary).scatter_(1, order, rising).to(logits.dtype)

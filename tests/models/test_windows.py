"""Which layers get a window: each family reads config.json as transformers does."""

from functools import partial

import pytest
import torch

from ascend_ray.backends.portable import PortableBackend
from ascend_ray.checkpoint.model_config import parse_config, read_config
from ascend_ray.layers.scope import Scope
from ascend_ray.models.qwen2 import Qwen2
from tests.support import multimodal
from tests.support.checkpoints import ALTERNATING, copy_with
from tests.support.fleet import Fleet, finished
from tests.support.harness import TOLERANCE, Harness, assert_parity, logprob_gaps

SCORED = {"max_tokens": 6, "temperature": 1.0, "logprobs": 3, "prompt_logprobs": 3}
ON = {"use_sliding_window": True, "sliding_window": 9}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mistral", {"sliding_window": None}),
        ("mistral", {"layer_types": ALTERNATING[:2]}),
        ("mixtral", {"sliding_window": None}),
        ("qwen2-window", {"layer_types": None, "max_window_layers": 2}),
        ("qwen2-window", {"layer_types": None, "use_sliding_window": False}),
        ("qwen3-window", {"layer_types": None, "max_window_layers": 0}),
        ("qwen3-moe", ON | {"max_window_layers": 2}),
        ("qwen3-next", ON | {"max_window_layers": 0}),
    ],
    ids=str,
)
def test_text_models(tiny, tmp_path, name, changes):
    folder = copy_with(tiny(name), tmp_path, config=lambda config: config.update(changes))
    assert_parity(folder, Harness(folder, enforce_eager=True).generate([list(range(90))], **SCORED))


@pytest.mark.parametrize("model_type", multimodal.VISION)
def test_models_that_see(seeing, tmp_path, model_type):
    def turn_on(config):
        config["text_config"].pop("layer_types", None)
        config["text_config"] |= ON | {"max_window_layers": 2}

    folder, case = copy_with(seeing(model_type), tmp_path, config=turn_on), multimodal.TWO_IMAGES
    prompt, media = case.prepare(folder)
    no_media_tokens = dict.fromkeys(multimodal.IDS.values(), -100.0)
    with Fleet() as fleet:
        fleet.add("both", folder)
        [result] = finished(fleet.begin([prompt], media=[media], logit_bias=no_media_tokens, **SCORED))
    assert logprob_gaps(folder, result, partial(multimodal.reference_logprobs, case)).max() < TOLERANCE


@pytest.mark.parametrize(("context", "windows"), [(21, [None, None, None]), (22, [None, 21, 21])])
def test_a_window_that_holds_the_served_context_is_none(tiny, context, windows):
    scope = Scope(PortableBackend(torch.float32, "meta"))
    Qwen2(scope, parse_config(read_config(tiny("qwen2-window")), Qwen2.config_type), context)
    assert [cache.window for cache in scope.declared.paged_caches] == windows

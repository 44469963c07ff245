import pytest

from ascend_ray.cli.flags import parse_settings
from ascend_ray.config.server import ServerSettings
from ascend_ray.config.topology import needs_serve, served_models
from ascend_ray.console import log
from ascend_ray.errors import UserError


def settings_of(flags):
    return parse_settings(ServerSettings, ["m", *flags.split()], "serve", "")


@pytest.mark.parametrize(
    ("flags", "pools", "on_serve"),
    [
        ("-tp 2 -dp 3 -ep", [("both", 6, 1, 1, 1)], False),
        ("-dp 3 -tp 2", [("both", 2, 3, 3, 3)], True),
        ("-asc 2", [("both", 1, 1, 1, 1)], True),
        ("--min-replicas 0", [("both", 1, 0, 1, 1)], True),
        ("--min-replicas 2", [("both", 1, 2, 2, 2)], True),
        ("-dp 2 --min-replicas 1 --max-replicas 4", [("both", 1, 1, 2, 4)], True),
        (
            "-tp 2 --decode-replicas 3 --prefill-tensor-parallel-size 4",
            [("prefill", 4, 1, 1, 1), ("decode", 2, 3, 3, 3)],
            True,
        ),
        (
            "--max-replicas 5 --prefill-min-replicas 0 --decode-max-replicas 2",
            [("prefill", 1, 0, 1, 5), ("decode", 1, 1, 1, 2)],
            True,
        ),
        ("-ep -dp 2 --decode-data-parallel-size 8", [("prefill", 2, 1, 1, 1), ("decode", 8, 1, 1, 1)], True),
    ],
)
def test_pools_follow_from_the_flags(flags, pools, on_serve):
    [model] = served_models(settings := settings_of(flags))
    assert [
        (each.role, each.settings.total_ranks, each.least, each.initial, each.most) for each in model.pools
    ] == pools
    assert needs_serve(settings, [model]) == on_serve


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--min-replicas 3 --max-replicas 2", "3 replicas are asked for, but its maximum is 2"),
        ("--prefill-replicas 3 --max-replicas 2", "in the prefill pool"),
        ("--prefill-replicas 1 -dp 2", "not with -dp"),
        ("--decode-data-parallel-size 2", "needs --enable-expert-parallel"),
        ('--extra-models {"m":"other"}', "a name of its own"),
        ('--extra-models {"b":[1]}', "give its options"),
        ('--extra-models {"b":{}}', "'b': name a model"),
        ('--extra-models {"b":{"model":"x","port":1}}', "--port cannot be set for one model"),
        ('--extra-models {"b":{"model":"x","max-model-lem":1}}', "did you mean --max-model-len"),
    ],
)
def test_a_contradiction_is_refused(flags, message):
    with pytest.raises(UserError, match=message):
        served_models(settings_of(flags))


def test_an_extra_model_inherits_the_device_but_not_the_first_models_sizes():
    _, extra = served_models(settings_of('--device cpu -tp 2 --max-model-len 99 --extra-models {"b":"other"}'))
    settings = extra.settings
    assert (
        extra.names,
        settings.model.name,
        settings.device.kind,
        settings.total_ranks,
        settings.model.max_model_len,
    ) == (
        ["b"],
        "other",
        "cpu",
        1,
        None,
    )


@pytest.mark.parametrize("flag", ["--downscale-delay", "--kv-transfer-timeout"])
def test_an_option_without_effect_is_named(monkeypatch, flag):
    warnings = []
    monkeypatch.setattr(log, "warning", lambda text, *args: warnings.append(text % args))
    served_models(settings_of(f"{flag} 5"))
    assert [each.split()[:3] for each in warnings] == [[flag, "is", "ignored:"]]

"""Programs and scripts that were written against a release keep working."""

import shlex

import pytest
import yaml

import ascend_ray
from tests.released import commands, exports
from tests.released.facts import assert_kept, read


def test_exports(release):
    assert_kept(read(release, "exports"), exports.facts())


def test_bad_parameters_raise_value_error():
    with pytest.raises(ValueError, match="temperature"):
        ascend_ray.SamplingParams(temperature=-1)


def test_version_and_help():
    assert commands.call("--version")[:2] == (0, f"{ascend_ray.__version__}\n")
    assert commands.call("-h").status == commands.call("bench", "--help").status == 0


@pytest.mark.parametrize("command", commands.WITH_SETTINGS + commands.CLIENTS)
def test_every_flag_is_accepted(release, command):
    assert commands.refused(command, read(release, "flags").get(command, [])) == {}


def test_defaults(release):
    assert_kept(read(release, "defaults"), commands.defaults())


def test_a_flag_that_was_ignored_has_its_notice_or_is_now_ours(release):
    ours = {spelling for _, spellings, *_ in commands.listed("serve") for spelling in spellings}
    with commands.stopping("serve") as run:
        for words in map(shlex.split, read(release, "flags")["ignored"]):
            assert words[0].partition(".")[0] in ours or "ignored" in run(words).err, words


@pytest.mark.parametrize("separator", "-_")
@pytest.mark.parametrize("command", commands.WITH_SETTINGS)
def test_every_flag_is_a_key_of_a_config_file(release, command, separator, tmp_path):
    options = commands.as_options(command, read(release, "flags")[command])
    options.pop("url", None)
    (tmp_path / "all.yaml").write_text(yaml.dump({key.replace("-", separator): options[key] for key in options}))
    (tmp_path / "unknown.yaml").write_text("no-such-key: 1")
    assert commands.refused(command, [f"--config {tmp_path}/all.yaml"]) == {}
    assert commands.refused(command, [f"--config {tmp_path}/unknown.yaml"])


def test_every_engine_flag_is_an_argument_of_llm(release):
    flags = read(release, "flags")
    options = commands.as_options("doctor", [use for use in flags["doctor"] if use in flags["serve"]])
    arguments = {key.replace("-", "_"): value for key, value in options.items()}
    with pytest.raises(ValueError, match="name a model"):
        ascend_ray.LLM("", **arguments)
    with pytest.raises(ValueError, match="no_such_argument"):
        ascend_ray.LLM("", **arguments, no_such_argument=1)

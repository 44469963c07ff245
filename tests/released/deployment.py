"""The chart's values, and the Serve application that it names."""

import json
import subprocess

import yaml

from tests.released.facts import schema_facts

_APPLICATIONS = {
    "one pool": {},
    "two pools": {"prefill-replicas": 1, "decode_replicas": 2},
    "two models": {"min-replicas": 0, "max-replicas": 3, "api-server-count": 2},
}
_PARSERS = {
    "tool-call-parser": "hermes qwen3_xml qwen3_coder deepseek_v3 deepseek_v31 deepseek_v32 llama3_json granite "
    "granite4 pangu",
    "reasoning-parser": "qwen3 deepseek_r1 deepseek_v3 pangu",
}


def chart(folder):
    schema = json.loads((folder / "values.schema.json").read_text())
    defaults = yaml.safe_load((folder / "values.yaml").read_text())
    del defaults["rayVersion"]  # it follows the image
    return schema_facts(schema, "values", schema) | dict(_leaves(defaults, "values"))


def _leaves(value, path):
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            yield from _leaves(inner, f"{path}.{key}")
    else:
        yield f"{path} default", json.dumps(value)


def rendered(folder, release):
    """The objects that each of the release's example files gives, and the options that reach the model."""
    facts = {}
    for values in sorted(release.glob("values/*.yaml")):
        done = subprocess.run(["helm", "template", "test", folder, "-f", values], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        objects = list(filter(None, yaml.safe_load_all(done.stdout)))
        facts[values.name] = sorted(f"{each['kind']}/{each['metadata']['name']}" for each in objects)
        for each in objects:
            if each["kind"] == "RayService":
                [application] = yaml.safe_load(each["spec"]["serveConfigV2"])["applications"]
                facts |= _leaves(application, f"{values.name} application")
    return facts


def applications(model):
    """The deployments of each application, by the names with which a Serve config overrides them."""
    from ray.serve._private.build_app import build_app

    from ascend_ray.cluster.deploy import build

    facts = {}
    for case, own in _APPLICATIONS.items():
        extra = {"extra-models": {"second": {"model": str(model)}}} if case == "two models" else {}
        built = build_app(
            build({"model": str(model), "device": "cpu", "dedicated-nodes": True} | own | extra), name="ascend-ray"
        )
        facts[f"{case} ingress"] = built.ingress_deployment_name
        for each in built.deployments:
            facts[f"{case}: {each.name}"] = sorted(each.ray_actor_options["resources"])
    return facts


def parsers(model):
    """The names that two flags take, which are checked only once there is a model."""
    from ascend_ray.cluster.deploy import build

    def is_accepted(flag, name):
        try:
            build({"model": str(model), "device": "cpu", "dedicated-nodes": True, flag: name})
        except ValueError:
            return False
        return True

    assert not any(is_accepted(flag, "unknown") for flag in _PARSERS)
    return {flag: [name for name in names.split() if is_accepted(flag, name)] for flag, names in _PARSERS.items()}

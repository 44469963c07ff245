import json
import subprocess

import pytest
import yaml

from ascend_ray.cli.main import main
from ascend_ray.config import options
from ascend_ray.config.commands import BatchSettings
from ascend_ray.config.server import ServerSettings
from tests.models import test_published as published
from tests.support import pangu
from tests.support.chart import CHART, DEPLOY, api_server, cluster_and_options, declared_resources, render, run

pytestmark = pytest.mark.deploy
NAMES = sorted(path.name.removesuffix(".values.yaml") for path in DEPLOY.glob("*.values.yaml"))
# No config.json of Pangu Pro MoE was found. These recalled sizes add up to its published 72 billion parameters.
PANGU = pangu.CONFIG | {
    "num_hidden_layers": 48,
    "hidden_size": 5120,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
}
PANGU |= {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 1344, "mlp_only_layers": []}
PANGU |= {
    "shared_expert_intermediate_size": 5376,
    "vocab_size": 153376,
    "max_position_embeddings": 131072,
    "torch_dtype": "bfloat16",
}
CONFIGS = {"qwen3": published.NEXT, "deepseek": published.V3, "pangu": PANGU}
EVERYTHING = {
    "ingress": {"enabled": True, "host": "llm.example.com", "className": "nginx", "tlsSecretName": "tls"},
    "hubToken": {"name": "hub"},
    "rayAuth": {"secretName": "ray"},
    "service": {"type": "LoadBalancer", "port": 80},
    "worker": {"runtimeClassName": "ascend", "tolerations": [{"operator": "Exists"}], "nodeSelector": {"a": "b"}},
    "networkPolicy": {"operatorNamespace": "kuberay", "clients": [{"podSelector": {}}]},
    "image": {"pullSecrets": [{"name": "registry"}]},
    "env": [{"name": "HCCL_BUFFSIZE", "value": "400"}],
}
POD_MONITORS = {  # a stand-in, which checks nothing but lets the kind exist
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "podmonitors.monitoring.coreos.com"},
    "spec": yaml.safe_load("""
        group: monitoring.coreos.com
        scope: Namespaced
        names: {kind: PodMonitor, plural: podmonitors}
        versions:
          - {name: v1, served: true, storage: true,
             schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}"""),
}


@pytest.fixture(scope="module")
def kubernetes(request, tmp_path_factory):
    definitions = request.config.getoption("--kuberay-crds")
    assert definitions, "name the folder of KubeRay's definitions: make test-deploy KUBERAY_CRDS=PATH"
    with api_server(folder := tmp_path_factory.mktemp("kubernetes")) as config, pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", str(config))
        patch.setenv("KUBECACHEDIR", str(folder / "cache"))
        run("kubectl", "apply", "--server-side", "-f", definitions)
        run("kubectl", "wait", "--for=condition=Established", "--timeout=180s", "crd", "--all")
        yield


def accept_as_pods(cluster):
    """A resource definition checks a pod's shape, but not its sense."""
    groups = [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]
    pods = [
        {"apiVersion": "v1", "kind": "Pod"}
        | group["template"]
        | {"metadata": group["template"]["metadata"] | {"name": f"p{n}"}}
        for n, group in enumerate(groups)
    ]
    run("kubectl", "create", "--dry-run=server", "--validate=strict", "-f", "-", input=yaml.safe_dump_all(pods))


@pytest.mark.parametrize("name", NAMES)
def test_it_installs(kubernetes, name):
    notes = run("helm", "install", name, CHART, "-f", DEPLOY / f"{name}.values.yaml")
    kind = "rayjob" if "batch" in name else "rayservice"
    assert kind in notes
    spec = json.loads(run("kubectl", "get", kind, name, "-o", "json"))["spec"]
    accept_as_pods(spec.get("rayClusterSpec") or spec["rayClusterConfig"])


def test_it_upgrades_to_every_option(kubernetes, tmp_path):
    (more := tmp_path / "more.yaml").write_text(json.dumps(EVERYTHING))
    values = "-f", DEPLOY / "deepseek-v3-pools-a2.values.yaml"
    run("helm", "install", "all", CHART, *values)
    run("kubectl", "create", "-f", "-", input=json.dumps(POD_MONITORS))
    run("kubectl", "wait", "--for=condition=Established", "--timeout=180s", "crd", "--all")
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "ascend"}, "handler": "a"}
    run("kubectl", "create", "-f", "-", input=json.dumps(runtime))
    run("helm", "upgrade", "all", CHART, *values, "-f", more)
    made = run("kubectl", "get", "ingress,networkpolicy,podmonitor", "-l", "ascend-ray/release=all", "-o", "name")
    assert len(made.split()) == 3
    objects = render("deepseek-v3-pools-a2", "-f", more)
    accept_as_pods(cluster_and_options(objects)[0])
    run("kubectl", "create", "--dry-run=server", "--validate=strict", "-f", "-", input=json.dumps(objects["Pod"]))


@pytest.mark.parametrize("name", NAMES)
def test_it_agrees_with_plan(name, smol, tmp_path, capsys):
    cluster, given = cluster_and_options(render(name))
    chip = yaml.safe_load((DEPLOY / f"{name}.values.yaml").read_text())["chip"]
    given.pop("dedicated-nodes", None)
    options.resolve(
        BatchSettings if "batch" in name else ServerSettings, {k.replace("-", "_"): v for k, v in given.items()}
    )

    config = CONFIGS.get(name.partition("-")[0]) or json.loads((smol / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config))
    given = {key: value for key, value in given.items() if not key.endswith("-file")}
    (tmp_path / "plan.yaml").write_text(json.dumps(given | {"model": str(tmp_path), "device": chip}))
    assert main(["plan", "--config", str(tmp_path / "plan.yaml"), "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["notices"] == []

    for group in cluster["workerGroupSpecs"]:
        if group["groupName"] != "gateway":
            limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
            ranks = int(limits["cpu"]) // given["cpu-threads"] if chip == "cpu" else declared_resources(group)["NPU"]
            assert [int(count) for key, count in limits.items() if "Ascend" in key] == [ranks] * (chip != "cpu")
            assert (
                ranks * group["numOfHosts"] * group["replicas"]
                == plan.get("pools", {}).get(group["groupName"], plan)["ranks"]
            )


@pytest.mark.parametrize(
    ("values", "pods"),
    [
        ("parallel.tensor=16", (2, 8)),
        ("parallel.tensor=16,chip=a3", (1, 16)),
        ("parallel.pipeline=3", (2, 8)),
        ("parallel.tensor=3,parallel.pipeline=3", (2, 6)),
    ],
)
def test_no_tensor_group_is_split_that_a_node_could_hold(values, pods):
    group = cluster_and_options(render("qwen3-next-80b-a2", "--set", values))[0]["workerGroupSpecs"][-1]
    assert (group["numOfHosts"], declared_resources(group)["NPU"]) == pods


def test_only_an_upgrade_without_downtime_changes_the_pods_with_the_options():
    def pods(*values):
        return cluster_and_options(render("cpu-trial", "--set", ",".join(values)))[0]

    assert pods("options.seed=1") != pods("options.seed=2")
    assert pods("options.seed=1", "upgrade=in-place") == pods("options.seed=2", "upgrade=in-place")


def test_text_stays_text_and_the_environment_is_that_for_bare_metal():
    odd = "a: b\n'c' \"d\" $(e) {{ f }}"
    for name in ("cpu-trial", "qwen3-next-80b-batch"):
        cluster, given = cluster_and_options(render(name, "--set-json", f"servedModelName={json.dumps(odd)}"))
        assert given["served-model-name"] == odd
    variables = {
        f"{each['name']}={each['value']}"
        for each in cluster["headGroupSpec"]["template"]["spec"]["containers"][0]["env"]
    }
    assert {line for line in (DEPLOY / "ray.env").read_text().splitlines() if line[0] != "#"} <= variables


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("model=", "/model"),
        ("paralel.tensor=2", "'paralel' not allowed"),
        ("chip=910b", "/chip"),
        ("parallel.data=2", "needs parallel.expert"),
        ("replicas.min=3", "min is 3, but max is 2"),
        ("pools.decode.max=2", "need pools.enabled"),
        ("pools.enabled=true,chip=310p", "310P cannot"),
        ("options.tensor_parallel_size=2", "the chart derives this"),
        ("batch.enabled=true", "batch.claimName"),
        ("weights.claimName=a,weights.hostPath=/b", "not both"),
    ],
)
def test_a_mistake_is_refused(values, message):
    command = ["helm", "template", "test", CHART, "-f", DEPLOY / "cpu-trial.values.yaml", "--set", values]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode and message in done.stderr

"""The Helm chart, and a real API server to install it on. No operator or pod runs."""

import contextlib
import json
import secrets
import socket
import subprocess
from pathlib import Path

import yaml

from tests.support.server import wait_until

ROOT = Path(__file__).parents[2]
CHART, DEPLOY = ROOT / "helm/ascend-ray", ROOT / "deploy"


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def render(name, *flags):
    """The objects for deploy/NAME.values.yaml, by kind."""
    text = run("helm", "template", "test", CHART, "-f", DEPLOY / f"{name}.values.yaml", *flags)
    return {each["kind"]: each for each in yaml.safe_load_all(text) if each}


def cluster_and_options(objects):
    if job := objects.get("RayJob"):
        config = yaml.safe_load(job["spec"]["runtimeEnvYAML"])["env_vars"]["BATCH_CONFIG"]
        return job["spec"]["rayClusterSpec"], json.loads(config)
    spec = objects["RayService"]["spec"]
    return spec["rayClusterConfig"], yaml.safe_load(spec["serveConfigV2"])["applications"][0]["args"]


def declared_resources(group):
    """KubeRay pastes the parameter into a shell command."""
    return json.loads(run("bash", "-c", f"printf %s {group['rayStartParams']['resources']}"))


@contextlib.contextmanager
def started(command, log):
    with log.open("w") as output, subprocess.Popen(list(map(str, command)), stdout=output, stderr=output) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def api_server(folder):
    """Yields the path of a kubeconfig."""
    with contextlib.ExitStack() as reserved:
        client, peer, port = (
            reserved.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(3)
        )
    token, key, etcd_url = secrets.token_hex(16), folder / "accounts.key", f"http://127.0.0.1:{client}"
    run("openssl", "genrsa", "-out", key, 2048)
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    etcd = ["etcd", f"--data-dir={folder}/etcd", "--unsafe-no-fsync", f"--listen-peer-urls=http://127.0.0.1:{peer}"]
    etcd += [f"--listen-client-urls={etcd_url}", f"--advertise-client-urls={etcd_url}"]
    flags = {
        "etcd-servers": etcd_url,
        "cert-dir": folder,
        "secure-port": port,
        "token-auth-file": folder / "tokens.csv",
    }
    flags |= dict.fromkeys(("bind-address", "advertise-address"), "127.0.0.1")
    flags |= dict.fromkeys(("service-account-key-file", "service-account-signing-key-file"), key)
    flags |= {"service-account-issuer": "https://127.0.0.1", "service-cluster-ip-range": "10.0.0.0/24"}
    flags |= {
        "endpoint-reconciler-type": "none",
        "authorization-mode": "RBAC",
        "disable-admission-plugins": "ServiceAccount",
    }
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "apiserver.crt")}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "clusters": [{"name": "test", "cluster": cluster}],
    }
    config["users"] = [{"name": "test", "user": {"token": token}}]
    config["contexts"] = [{"name": "test", "context": {"cluster": "test", "user": "test"}}]
    (path := folder / "kubeconfig").write_text(json.dumps(config))
    server = ["kube-apiserver", *(f"--{name}={value}" for name, value in flags.items())]
    with started(etcd, folder / "etcd.log"), started(server, folder / "api.log"):
        probe = ["kubectl", "--kubeconfig", path, "get", "--raw", "/readyz"]
        wait_until(lambda: subprocess.run(probe, capture_output=True).returncode == 0, timeout=180)
        yield path

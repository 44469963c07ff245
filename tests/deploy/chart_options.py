"""Prints helm/ascend-ray/files/options.json. `make docs` runs it, and a test checks that the file is current."""

import json

from ascend_ray.cluster.deploy import _NOT_HERE
from ascend_ray.config.commands import BatchSettings
from ascend_ray.config.pool_options import why_shared
from ascend_ray.config.server import ServerSettings
from ascend_ray.config.settings import declarations
from ascend_ray.config.topology import _SERVER_WIDE
from ascend_ray.config.vllm_options import IGNORED, TRANSLATED, UNSUPPORTED


def render():
    service = {name for name, each in declarations(ServerSettings).items() if each.section != "nodes"} - {*_NOT_HERE}
    takes = {"a service": service, "an extra model": service - {*_SERVER_WIDE}, "a batch": declarations(BatchSettings)}
    takes["a pool"] = {name for name in service if not why_shared(name)}
    anywhere = {*IGNORED, *TRANSLATED}
    names = {*declarations(ServerSettings), *declarations(BatchSettings), *anywhere}
    uses = {name: [use for use, own in takes.items() if name in own or name in anywhere] for name in names}
    refused = {
        name: {"reason": reason, "harmless": [_as_helm_prints(value) for value in harmless]}
        for name, (reason, harmless) in UNSUPPORTED.items()
    }
    return f'{{\n"uses": {_one_on_each_line(uses)},\n"refused": {_one_on_each_line(refused)}\n}}\n'


def _as_helm_prints(value):
    return (f"[{' '.join(value)}]" if isinstance(value, list) else str(value)).lower()


def _one_on_each_line(entries):
    lines = (f'  "{name.replace("_", "-")}": {json.dumps(entries[name])}' for name in sorted(entries))
    return "{\n" + ",\n".join(lines) + "\n}"


if __name__ == "__main__":
    print(render(), end="")

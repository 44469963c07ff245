"""Records a release: its public surface as facts, and a small file of each format that it stores.

To pin the next release, set up a clean checkout of it, put helm on the PATH, and run there:

    PYTHONPATH=THIS_CHECKOUT .venv/bin/python -m tests.released.record

Commit the new folder, which is named after the commit; the tests find it. First teach the modules beside this one any
new command, route or format, and the new flags that `--help` does not show. An earlier release's folder never changes.
"""

import json
import platform
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import ascend_ray
from tests.released import commands, deployment, exports, facts, formats, models, routes


def record_stored_files(release, scratch):
    model = models.generator(scratch / "model")
    for scheme in formats.SCHEMES:
        formats.quantize(model, scheme, release / scheme)
        logprobs, outputs = formats.generated(release / scheme)
        (release / f"{scheme}.logprobs.json").write_text(json.dumps(logprobs) + "\n")
    facts.write(release, "outputs", outputs)

    (scratch / "half.jsonl").write_text("".join(formats.BATCH[: len(formats.BATCH) // 2]))
    formats.run_batch(release, scratch / "half.jsonl", release / "batch-output.jsonl")
    (release / "batch-input.jsonl").write_text("".join(formats.BATCH))

    for write in (formats.plan, formats.plan_with_pools, formats.doctor):
        (release / f"{write.__name__}.json").write_text(scrubbed(write(release), scratch))
    (release / "serve.yaml").write_text(routes.CONFIG)
    (release / "qualify").mkdir()
    (release / "qualify/report.json").write_text(scrubbed(formats.qualify(release, scratch / "qualify"), scratch))


def record_servers(release, scratch):
    with routes.serve(release) as server:
        for probe in (routes.fields, routes.generation, routes.metrics):
            facts.write(release, probe.__name__, probe(server))
        facts.write(release, "status", facts.shape(json.loads(formats.status(server)), ""))
        (release / "bench.json").write_text(formats.bench(server, scratch))
        facts.write(
            release, "comparison", formats.comparison(formats.qualify_against(release, server, scratch / "new"))
        )
    facts.write(release, "embedding", routes.embedding(release))
    for probe in (routes.classification, routes.speech):
        facts.write(release, probe.__name__, probe(scratch / probe.__name__))


def record_commands(release):
    uses = {command: list(commands.uses(command)) for command in commands.WITH_SETTINGS + commands.CLIENTS}
    for command, own in uses.items():
        assert not (refused := commands.refused(command, own)), (command, refused)
    facts.write(release, "flags", uses | {"ignored": commands.split(commands.IGNORED)})
    facts.write(release, "defaults", commands.defaults())


def record_deployment(release, checkout):
    (release / "values").mkdir()
    for values in checkout.glob("deploy/*.values.yaml"):
        shutil.copy(values, release / "values")
    facts.write(release, "chart", deployment.chart(checkout / "helm/ascend-ray"))
    facts.write(release, "rendered", deployment.rendered(checkout / "helm/ascend-ray", release))
    for probe in (deployment.applications, deployment.parsers):
        facts.write(release, probe.__name__, probe(release / "w8a8"))


def scrubbed(text, scratch):
    private = {scratch: "/scratch", Path.cwd(): "/checkout", Path(__file__).parents[2]: "/checkout"}
    private |= {Path.home(): "/home", platform.platform(): "Linux", socket.gethostname(): "host"}
    for own, neutral in private.items():
        text = text.replace(str(own), neutral)
    return text


def main():
    checkout = Path.cwd()
    assert Path(ascend_ray.__file__).is_relative_to(checkout), "run this in the release's checkout, with its Python"
    commit = subprocess.check_output(["git", "rev-parse", "--short=7", "HEAD"], text=True).strip()
    release = Path(__file__).parent / commit
    (release / "facts").mkdir(parents=True)
    facts.write(release, "exports", exports.facts())
    record_commands(release)
    with tempfile.TemporaryDirectory() as scratch:
        record_stored_files(release, Path(scratch))
        record_deployment(release, checkout)
        record_servers(release, Path(scratch))


if __name__ == "__main__":
    main()

"""The real lm-eval on small local tasks: through our endpoint, it scores as it does with its own `hf` model."""

import asyncio
import json
import traceback

import pytest

from ascend_ray.config.commands import QualifySettings
from ascend_ray.measure.client import Client
from ascend_ray.qualify.endpoint import ServerClient
from ascend_ray.qualify.report import Report
from ascend_ray.qualify.tasks import lacks_data, run_task
from tests.support.server import Server

pytestmark = pytest.mark.lm_eval

# Half of the answers are wrong, so that a score of neither 0 nor 1 is compared.
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Spain": "Oslo", "Egypt": "Lima", "Kenya": "Bern"}
QUESTION = "The capital of {{country}} is"
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": [*CAPITALS.values(), "Madrid", "Cairo", "Nairobi"],
        "metric_list": [{"metric": "acc"}],
    },
    "read": {"output_type": "loglikelihood", "doc_to_target": " {{city}}", "metric_list": [{"metric": "perplexity"}]},
    "write": {
        "output_type": "generate_until",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 12, "do_sample": False},
        "filter_list": [
            {
                "name": "city",
                "filter": [
                    {"function": "regex", "regex_pattern": "|".join(CAPITALS.values())},
                    {"function": "take_first"},
                ],
            }
        ],
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    (folder / "rows.jsonl").write_text("\n".join(json.dumps({"country": a, "city": b}) for a, b in CAPITALS.items()))
    data = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "cache")}
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "doc_to_text": QUESTION}
    for name, own in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, "doc_to_target": "city"} | common | own))
    (folder / "all.yaml").write_text(json.dumps({"group": "capitals", "task": [*TASKS]}))
    lost = {"task": "lost", "dataset_kwargs": {"data_files": str(folder / "nowhere.jsonl")}}
    (folder / "lost.yaml").write_text(json.dumps(common | TASKS["read"] | lost))
    return folder


@pytest.fixture(scope="module")
def trained(smol):
    with (
        Server(smol, "--dtype", "float32", "--max-num-seqs", 8, "--cpu-threads", 1) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
        yield server


def evaluate(tasks, names, model, arguments, **options):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=str(tasks), include_defaults=False)
    return simple_evaluate(model, arguments, names, task_manager=manager, device="cpu", bootstrap_iters=0, **options)


def qualify(server, model, tasks, task, folder):
    async def open_endpoint():
        async with Client(server.url) as client:
            return await ServerClient.open(client, [])

    report = Report(model="", created="", quick=False)
    settings = QualifySettings.from_flat(model=str(model), include_path=str(tasks))
    run_task(report, settings, asyncio.run(open_endpoint()), task, folder)
    return report


def test_qualify_gets_the_scores_of_the_hf_model(trained, smol, tasks, tmp_path):
    expected = evaluate(tasks, [*TASKS], "hf", {"pretrained": str(smol), "dtype": "float32"})["results"]
    report = qualify(trained, smol, tasks, "capitals", tmp_path / "1")
    assert {figure.name: figure.value for figure in report.figures} == {
        "choose acc": expected["choose"]["acc,none"],
        "read perplexity": pytest.approx(expected["read"]["perplexity,none"], rel=0.005),
        "write exact_match (city)": expected["write"]["exact_match,city"],
    }
    assert [figure.higher_is_better for figure in report.figures] == [True, False, True]
    assert 0 < expected["choose"]["acc,none"] < 1 and 0 < expected["write"]["exact_match,city"] < 1
    assert "0-shot" in report.versions["task write"]


def test_its_chat_client_gets_the_replies_of_the_hf_model(trained, smol, tasks):
    ours = {"model": str(smol), "base_url": f"{trained.url}/v1/chat/completions"}
    replies = [
        [each["resps"] for each in evaluate(tasks, ["write"], *model, apply_chat_template=True)["samples"]["write"]]
        for model in [("local-chat-completions", ours), ("hf", {"pretrained": str(smol), "dtype": "float32"})]
    ]
    assert replies[0] == replies[1]


def test_a_missing_data_set_is_told_from_a_failing_server(trained, tasks):
    unknown = {"model": "unknown", "base_url": f"{trained.url}/v1/chat/completions", "max_retries": 1}
    for task, lacks in [("lost", True), ("write", False)]:
        with pytest.raises(OSError) as caught:
            evaluate(tasks, [task], "local-chat-completions", unknown, apply_chat_template=True)
        assert lacks_data("".join(traceback.format_exception(caught.value))) == lacks

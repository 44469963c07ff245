"""Add a column of replies to a Parquet table of any size, with one copy of the model on each device.

    pip install "ray[data]"
    ray job submit --working-dir examples -- python ray_data.py MODEL IN_FOLDER OUT_FOLDER --copies 8 --npu

The table needs a column `prompt`. Every node must see both folders, or they can be URLs of an object store.
"""

import argparse
from typing import Any

import ray

from ascend_ray import LLM, SamplingParams


class Replier:
    def __init__(self, model: str, device: str, threads: int) -> None:
        # Ray shows each actor only its own NPU, so the engine needs no placement of its own.
        self._llm = LLM(model, device=device, cpu_threads=threads)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        conversations = [[{"role": "user", "content": str(prompt)}] for prompt in batch["prompt"]]
        results = self._llm.chat(conversations, SamplingParams(temperature=0, max_tokens=64), use_tqdm=False)
        return batch | {"reply": [result.outputs[0].text for result in results]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "source", "target"):
        parser.add_argument(name)
    parser.add_argument("--copies", type=int, default=1)
    parser.add_argument("--npu", action="store_true")
    args = parser.parse_args()
    replies = ray.data.read_parquet(args.source).map_batches(
        Replier,
        fn_constructor_args=(args.model, "npu" if args.npu else "cpu", 1),
        compute=ray.data.ActorPoolStrategy(size=args.copies),
        batch_size=1024,  # several times max_num_seqs, so that few steps are part empty
        num_cpus=1,
        resources={"NPU": 1} if args.npu else {},
    )
    replies.write_parquet(args.target)


if __name__ == "__main__":
    main()

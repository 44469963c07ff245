"""Runs in OpenVINO's environment. Answers each line of "REQUESTS IN OUT" with the seconds that they take."""

import os
import sys
import time

import numpy as np
import openvino
import openvino_genai as genai


def main() -> None:
    scheduling = genai.SchedulerConfig()
    scheduling.max_num_batched_tokens, scheduling.cache_size, scheduling.enable_prefix_caching = 512, 1, False
    threads = {"INFERENCE_NUM_THREADS": len(os.sched_getaffinity(0))}
    pipeline, chance = (
        genai.ContinuousBatchingPipeline(sys.argv[1], scheduling, "CPU", threads),
        np.random.default_rng(),
    )
    for line in sys.stdin:
        requests, input_len, output_len = map(int, line.split())
        options = genai.GenerationConfig(max_new_tokens=output_len, ignore_eos=True)
        prompts = [openvino.Tensor(chance.integers(100, 1000, (1, input_len))) for _ in range(requests)]
        start = time.perf_counter()
        results = pipeline.generate(prompts, [options] * requests)
        seconds = time.perf_counter() - start
        if [len(each.m_generation_ids[0]) for each in results] != [output_len] * requests:
            sys.exit("OpenVINO generated another number of tokens than was asked for")
        print(seconds, flush=True)


if __name__ == "__main__":
    main()

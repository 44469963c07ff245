apiVersion: v2
name: ascend-ray
description: An OpenAI-compatible LLM service or batch job on Huawei Ascend NPUs, run by KubeRay
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"

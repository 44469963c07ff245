PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := $(VENV)/bin

.PHONY: run setup test test-slow test-emulator test-deploy lint docs bench clean

run: setup
	$(BIN)/ascend-ray serve $(MODEL) $(ARGS)

setup: $(VENV)/installed

# An editable install: Python changes apply at once, and a change to the kernels brings this rule back.
$(VENV)/installed: pyproject.toml $(wildcard kernels/*)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable '.[dev]'
	touch $@

test: setup
	$(BIN)/pytest -m 'not slow and not emulator and not deploy'

test-slow: setup
	$(BIN)/pytest -m 'slow and not emulator'

# torch_npu changes torch on import, and breaks a plain `import torch` without CANN. So it stays out of the
# environment itself, and its tests have their own process.
test-emulator: setup $(VENV)/torch-npu
	PYTHONPATH=$(abspath $(VENV)/torch-npu) $(BIN)/pytest -m emulator tests/ascend

$(VENV)/torch-npu: | setup
	$(BIN)/pip install --no-deps --target $@ torch-npu==2.13.0

# CONTRIBUTING.md lists the programs that this needs.
test-deploy: setup
	$(BIN)/pytest -m deploy tests/deploy --kuberay-crds='$(KUBERAY_CRDS)'

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: setup
	$(BIN)/python -m ascend_ray.cli.reference > docs/options.md

# Builds the peers in build/bench, and measures for about half an hour. Nothing else should run meanwhile.
bench: setup
	$(BIN)/pip install matplotlib sentence-transformers
	benchmarks/prepare_peers.sh $(BIN)/python build/bench
	$(BIN)/python -m benchmarks.scorecard build/bench --chart docs/performance.svg
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.faster_decoding speculation
	$(BIN)/python -m benchmarks.faster_decoding useless-head
	$(BIN)/python -m benchmarks.faster_decoding quantisation
	$(BIN)/python -m benchmarks.faster_decoding quantisation --rounds 3 --model build/bench/granite
	$(BIN)/python -m benchmarks.api_costs grammars
	$(BIN)/python -m benchmarks.api_costs embeddings

clean:
	rm -rf $(VENV) build dist

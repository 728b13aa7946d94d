# uv is installed into .tools/ when the machine has none.
UV := $(shell command -v uv || echo .tools/uv/bin/uv)
BIN := .venv/bin

.PHONY: install demo demo-hub test test-install test-versions test-live lint format docs build bench bench-runtime bench-toolkit bench-hub bench-sdk bench-threads bench-conversations chaos peers compare

.tools/uv/bin/uv:
	python3 -m venv .tools/uv
	.tools/uv/bin/pip install --quiet uv

install: $(UV)
	$(UV) sync --quiet

demo: install
	$(BIN)/python examples/support_desk.py

demo-hub: install
	$(BIN)/python examples/hub_demo.py

test: install
	$(BIN)/pytest -n 2 --dist worksteal -ra

test-install: install
	$(BIN)/pytest -n 2 --dist worksteal -ra -m install tests/packaging

test-versions: $(UV)
	.ci/test-core-on newest-python
	.ci/test-core-on lowest-versions

test-live: install
	tests/live/with-ollama $(BIN)/pytest -m live tests/live

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	for package in packages/*/; do (cd $$package && ../../$(BIN)/deptry src) || exit 1; done

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: install
	$(BIN)/zensical build --clean --strict --config-file .mkdocs.yml

build: $(UV)
	$(UV) build --quiet --all-packages --clear --out-dir dist

chaos: install
	PYTHONPATH=tests $(BIN)/python -m chaos $(ARGS)

# The servers that ours is compared with. Aegra needs Python 3.12, which pyenv shows to uv only when asked.
# Messages name the installed langchain, which our tests bring, so the reference has it too.
peers: $(UV)
	$(UV) venv --quiet --allow-existing --python 3.11 .tools/langgraph-dev
	$(UV) pip install --quiet --compile-bytecode --python .tools/langgraph-dev 'langgraph-cli[inmem]==0.4.40' langgraph-api==0.16.7 langchain==1.7.1
	PYENV_VERSION=$$(pyenv latest 3.12 2>/dev/null) $(UV) venv --quiet --allow-existing --python 3.12 .tools/aegra
	$(UV) pip install --quiet --compile-bytecode --python .tools/aegra aegra-api==0.11.0 'uvicorn[standard]'

compare: install peers
	cd tests && ../$(BIN)/python -m server.comparison

bench: bench-runtime bench-toolkit bench-hub bench-sdk bench-threads bench-conversations

bench-toolkit bench-hub bench-sdk bench-threads bench-conversations: bench-%: install
	cd tests && ../$(BIN)/python -m benchmarks.$*

bench-runtime: install peers
	$(UV) venv --quiet --allow-existing --python .venv .tools/bench
	$(UV) pip install --quiet --compile-bytecode --python .tools/bench -r tests/benchmarks/requirements.txt
	cd tests && ../.tools/bench/bin/python -m benchmarks $(ARGS)

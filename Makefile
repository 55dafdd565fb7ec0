PYTHON ?= python3
BIN := .venv/bin
DATA ?= data

.PHONY: setup demo test lint docs benchmark

setup: .venv/.installed

# uv finds or downloads the Python of .python-version. $(PYTHON) only installs uv.
.venv/pyvenv.cfg: .python-version
	$(PYTHON) -m venv --clear .uv
	.uv/bin/python -m pip install --quiet uv
	.uv/bin/uv venv --quiet --clear --no-project --python "$$(cat $<)" .venv
	$(BIN)/python -m ensurepip --default-pip >/dev/null

.venv/.installed: .venv/pyvenv.cfg pyproject.toml requirements.txt
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/python examples/demo.py demo

test: setup
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: setup
	$(BIN)/mkdocs build --strict

# Each peer has its own environment, because their requirements conflict. PySODMetrics pins
# versions that have no build for Python 3.14, so its dependencies are installed separately.
.venv/peers: | setup
	$(BIN)/python -m venv $@/rembg $@/pysodmetrics
	$@/rembg/bin/python -m pip install --quiet 'rembg[cpu,cli]'
	$@/pysodmetrics/bin/python -m pip install --quiet --no-deps pysodmetrics mmeval
	$@/pysodmetrics/bin/python -m pip install --quiet opencv-python-headless 'plum-dispatch<2' \
		pyyaml rich scikit-image scikit-learn

benchmark: setup .venv/peers
	$(BIN)/python -m benchmarks --data=$(DATA) --peers=.venv/peers

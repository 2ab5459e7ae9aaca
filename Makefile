PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OWN_UV := .venv-uv/bin/uv
# `uv cache dir` fails if uv is missing, or older than pyproject.toml requires.
UV := $(shell uv cache dir >/dev/null 2>&1 && echo uv || echo $(OWN_UV))
export UV_COMPILE_BYTECODE ?= 1

.PHONY: run test kernel test-slurm lint bench docs figures examples clean

run: $(VENV)/.installed-all ## Forecast the shipped example study
	$(BIN)/dacli train

# Each core has a pytest worker, so the threads of BLAS and OpenMP would only wait for each other.
test: kernel ## Run the tests, every spec in configs/ and the commands in the docs
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --dist worksteal

# Compiles the native engine into numba's cache. Otherwise several processes of the tests each compile it.
kernel: $(VENV)/.installed-dev
	$(BIN)/python -m tests.compile_kernel

SLURM := $(CURDIR)/build/slurm

test-slurm: $(VENV)/.installed-dev ## Start a one-node Slurm, run the tests that need it, and stop it
	trap 'tests/parallel/slurm.sh stop "$(SLURM)"' EXIT; tests/parallel/slurm.sh start "$(SLURM)" && \
	  DACLI_TEST_SLURM=1 SLURM_CONF="$(SLURM)/slurm.conf" $(BIN)/pytest -q tests/parallel/test_slurm.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers auto

bench: $(VENV)/.installed-bench ## Time every command and the Python API
	$(BIN)/python -m benchmarks.commands

docs: $(VENV)/.installed-dev ## Build the manual into build/site, and fail on a broken link
	$(BIN)/mkdocs build --strict

figures: $(VENV)/.installed-all ## Draw the figures of the README and the tutorial again
	$(BIN)/python -m docs.tools.figures

DATA := dacli/examples/data
MADE := build/examples
SIMULATE = $(BIN)/dacli simulate $(1) --quiet --no-plots --out $(MADE)/$(2)

# ring-100k with all but five seeds cut at a tenth, and a row only where the DA changes.
define HALF_FINISHED
import dacli
table = dacli.read_curves("$(DATA)/ring-100k.parquet", step=100)
table["turn_max"] = [100_000 if int(seed) <= 5 else 10_000 for seed in table["seed"]]
print("# Simulated by dacli: a model ring, not a real machine.")
print(table.query("turn <= turn_max").round(4).drop_duplicates(["seed", "da"]).to_csv(index=False), end="")
endef
export HALF_FINISHED

examples: $(VENV)/.installed-all ## Simulate the shipped example data again
	rm -rf $(MADE)
	$(call SIMULATE,da --turns 10000 --set format=parquet,short)
	$(call SIMULATE,da --turns 100000 --set format=parquet --set random_state=1,long)
	$(call SIMULATE,bpm --turns 256 --set format=sdds,kick)
	$(call SIMULATE,profiles --set simulation.unpaired=200 --set simulation.pixels=20,beam)
	cp $(MADE)/short/survival.parquet $(DATA)/ring-10k.parquet
	cp $(MADE)/long/survival.parquet $(DATA)/ring-100k.parquet
	$(BIN)/python -c "$$HALF_FINISHED" | gzip -9n > $(DATA)/ring-partial.csv.gz
	cp $(MADE)/kick/bpm.sdds $(DATA)/kick.sdds
	cp $(MADE)/kick/labels.csv $(DATA)/kick-labels.csv
	cp $(MADE)/kick/twiss.tfs $(DATA)/kick-twiss.tfs
	gzip -9n < $(MADE)/beam/profiles.csv > $(DATA)/profiles.csv.gz
	cp $(MADE)/beam/images.npz $(DATA)/images.npz
	$(BIN)/python -m benchmarks.lattices

clean:
	rm -rf $(VENV) .venv-uv build .mypy_cache .pytest_cache .ruff_cache .hypothesis

# Outside the clone, since pyenv obeys .python-version and may lack that version.
$(OWN_UV):
	cd / && $(PYTHON) -m venv --clear "$(CURDIR)/.venv-uv"
	.venv-uv/bin/python -m pip install --quiet uv

# The stem is a dependency group, or `all` for the extras alone. A venv of another Python version is replaced.
$(VENV)/.installed-%: pyproject.toml .python-version | $(filter $(OWN_UV),$(UV))
	$(BIN)/python -V 2>/dev/null | grep -qF "Python $$(cat .python-version)." || $(UV) venv --clear $(VENV)
	$(UV) pip install --quiet --python $(VENV) --editable ".[all]" $(addprefix --group=,$(filter-out all,$*))
	touch $@

# Every path here is relative, so the checkout may lie in a folder with spaces in its name.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# Huawei's CPU runtime, for the tests of `harmony`. It exists only for x86-64 Linux.
MINDSPORE := $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),.mindspore_lite)
# A file's tests stay with one worker, so that what they share is built once.
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-all lint compiler

demo: compiler $(INSTALLED)
	$(BIN)/python scripts/demo.py

test: compiler $(INSTALLED) $(MINDSPORE)
	$(PYTEST)

test-all: compiler $(INSTALLED) $(MINDSPORE)
	$(PYTEST) -m ""

lint: $(INSTALLED)
	$(BIN)/python -m ruff check
	$(BIN)/python -m ruff format --check
	$(BIN)/python -m mypy
	git ls-files -z '*.h' '*.cpp' | xargs -0 -r $(BIN)/clang-format --dry-run -Werror

# torch comes first: left to the package's version range, pip would take the newest release.
$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "Python 3.11 or newer is needed. Name one with: make PYTHON=python3.11" >&2; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install torch==2.13.0
	$(BIN)/python -m pip install -e ".[ascend,harmony,hexagon,quantize,zoo,dev]"
	touch $@

.mindspore_lite: | $(INSTALLED)
	$(BIN)/python scripts/fetch_mindspore_lite.py $@

compiler:
	@for cxx in $${CXX:-g++ c++ clang++}; do command -v "$$cxx" >/dev/null && exit 0; done; \
	echo "No C++ compiler was found (tried: $${CXX:-g++ c++ clang++}). Set CXX, or install one:" >&2; \
	echo "  Debian, Ubuntu: sudo apt install g++" >&2; \
	echo "  Fedora:         sudo dnf install gcc-c++" >&2; \
	echo "  macOS:          xcode-select --install" >&2; \
	exit 1

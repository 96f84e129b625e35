# `make test-released` builds the last release from the git history, and tests this tree with it.
RELEASE := 9f5144a472cd16d2d9901cea697f260698d3efa4
RELEASE_TREE := $(BUILD)/released/$(shell printf %.7s $(RELEASE))
HAS_RELEASE := git cat-file -e '$(RELEASE)^{commit}'

# CI may have made a shallow clone, which lacks the release until its history is fetched.
$(RELEASE_TREE)/Makefile:
	@$(HAS_RELEASE) 2>/dev/null || { git fetch --quiet --unshallow && $(HAS_RELEASE); } || { \
		echo "the git history here lacks the release $(RELEASE): use a full clone" >&2; exit 1; }
	@rm -rf $(@D) $(@D).part && mkdir -p $(@D).part
	@git archive $(RELEASE) | tar -x -C $(@D).part
	@mv $(@D).part $(@D)

# With its own makefiles, and none of this run's variables. -O1 only makes the build shorter.
$(RELEASE_TREE)/built: $(RELEASE_TREE)/Makefile
	@echo "building the release $(RELEASE)"
	@env -u MAKEFLAGS -u MAKELEVEL -u BUILD -u VARIANT -u WERROR \
		make -C $(@D) CFLAGS=-O1 all python build/driver >$@.log 2>&1 || { tail -n 40 $@.log; exit 1; }
	@mv $@.log $@

RELEASED_TESTS = $(PYTHON) -m pytest -q -p no:cacheprovider tests/released --build=$(BUILD) \
	--release=$(RELEASE_TREE)

.PHONY: test-released
test-released: all python tested-programs $(RELEASE_TREE)/built
	@$(RELEASED_TESTS) -m 'not lab' $(IN_PARALLEL)
	@$(RELEASED_TESTS) -m lab

# This tree's speed beside that of the release, which is built again with the usual optimisation.
.PHONY: bench-release
bench-release: bench-programs $(RELEASE_TREE)/Makefile
	@env -u MAKEFLAGS -u MAKELEVEL -u VARIANT make -C $(RELEASE_TREE) BUILD=fast all python fast/driver >/dev/null
	@$(PYTHON) tests/bench/compare.py --build=$(BUILD) --release=$(RELEASE_TREE)/fast \
		--parts=release,release_lab --name=release $(BENCH_FLAGS)

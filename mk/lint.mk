# `make lint` checks, `make format` rewrites. `make tidy FILES=...` checks chosen C files.
SOURCE_FOLDERS := $(wildcard common daemon client examples tests)
source_files = $(sort $(shell find $(SOURCE_FOLDERS) -name '$(1)' -not -path '*/build/*'))
C_FILES = $(call source_files,*.[ch])
SCRIPTS = $(call source_files,*.sh) $(wildcard .ci/run mk/*.sh mk/*/*.sh debian/*.postinst debian/*.postrm) \
	$(wildcard completion/*.bash)
FILES ?= $(C_FILES)

.PHONY: lint format lint-format lint-shell lint-types tidy
lint: lint-format lint-shell lint-types tidy

format:
	@clang-format -i $(C_FILES)

lint-format:
	@clang-format --dry-run -Werror $(C_FILES)

lint-shell:
	@shellcheck -x $(SCRIPTS)

lint-types:
	@$(PYTHON) -m mypy --cache-dir $(BUILD)/mypy

tidy: $(patsubst %.c,$(BUILD)/%.tidy,$(filter %.c,$(FILES)))

# They include the header by its installed name.
$(BUILD)/examples/%: ALL_CPPFLAGS += -Iclient/lib

# The object stands for the headers that the file includes.
$(BUILD)/%.tidy: %.c $(BUILD)/%.o .clang-tidy
	@clang-tidy --quiet $< -- $(ALL_CPPFLAGS) -isystem $(PYTHON_INCLUDE) -std=gnu11 \
		>$@.log 2>&1 || { cat $@.log; exit 1; }
	@mv $@.log $@

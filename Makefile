# `make` builds into build/. VARIANT=asan, tsan or fuzz builds into a folder of its own below it.
VERSION := 0.2.0
VARIANT ?=
BUILD ?= build$(if $(VARIANT),/$(VARIANT))
PYTHON ?= /usr/bin/python3
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/tensord

.PHONY: all clean
all: $(BUILD)/tensord $(BUILD)/tensorctl $(BUILD)/libtensord.so

clean:
	rm -rf build

include mk/compile.mk
include $(filter-out mk/compile.mk,$(sort $(wildcard mk/*.mk)))

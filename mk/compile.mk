# Flags, generated code, and the archives that programs and tests link.
MAKEFLAGS += --no-builtin-rules --no-print-directory $(if $(filter 0,$(MAKELEVEL)),-j$(shell nproc))
.DELETE_ON_ERROR:
.SECONDARY:

CFLAGS ?= -O2 -g
WARNINGS := -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wformat=2 \
	$(if $(WERROR),-Werror)
HARDENING := -fstack-protector-strong -fstack-clash-protection

FLAGS_ := -U_FORTIFY_SOURCE -D_FORTIFY_SOURCE=2
FLAGS_asan := -O1 -g1 -DTENSORD_AUDIT -fsanitize=address,undefined -fno-sanitize-recover=all \
	-fno-omit-frame-pointer
FLAGS_tsan := -O1 -g1 -DTENSORD_AUDIT -fsanitize=thread
FLAGS_audit := -O1 -g1 -DTENSORD_AUDIT
FLAGS_fuzz := $(FLAGS_asan) -fsanitize=fuzzer-no-link
ifeq ($(VARIANT),fuzz)
CC := clang
endif

ALL_CPPFLAGS = -I. -I$(BUILD) -iquote client/lib -D_GNU_SOURCE -DTENSORD_VERSION='"$(VERSION)"' $(CPPFLAGS)
ALL_CFLAGS = -std=gnu11 -pthread -fPIC -fno-semantic-interposition $(WARNINGS) $(HARDENING) \
	$(CFLAGS) $(FLAGS_$(VARIANT))
LINK = $(CC) $(ALL_CFLAGS) -Wl,--as-needed,-z,relro,-z,now $(LDFLAGS)

COMMON_LIBS := -lprotobuf-c -lzip -ljansson -lxxhash -lzstd -ldl -lm
DAEMON_LIBS := -levent_core -levent_extra -levent_openssl -levent_pthreads -lssl \
	-lcrypto -linih $(COMMON_LIBS)

sources = $(sort $(shell find $(1) -name '*.c' 2>/dev/null))
objects = $(patsubst %.c,$(BUILD)/%.o,$(1))

PROTOS := $(wildcard proto/*.proto)
PROTO_HEADERS := $(PROTOS:%.proto=$(BUILD)/%.pb-c.h)

$(BUILD)/proto/%.pb-c.c $(BUILD)/proto/%.pb-c.h: proto/%.proto
	@mkdir -p $(@D)
	@protoc-c --c_out=$(BUILD) $<

$(BUILD)/proto/%.o: $(BUILD)/proto/%.c | $(PROTO_HEADERS)
	@$(CC) $(ALL_CPPFLAGS) $(ALL_CFLAGS) -MMD -MP -c -o $@ $<

$(BUILD)/%.o: %.c | $(PROTO_HEADERS)
	@mkdir -p $(@D)
	@echo "CC $<"
	@$(CC) $(ALL_CPPFLAGS) $(ALL_CFLAGS) -MMD -MP -c -o $@ $<

$(BUILD)/client/lib/memory/scan_avx2.o: ALL_CFLAGS += \
	$(if $(filter x86_64%,$(shell $(CC) -dumpmachine)),-mavx2)

$(BUILD)/libcommon.a: $(call objects,$(call sources,common)) $(PROTOS:%.proto=$(BUILD)/%.pb-c.o)
$(BUILD)/libdaemon.a: $(call objects,$(filter-out daemon/main.c,$(call sources,daemon)))
$(BUILD)/libclient.a: $(call objects,$(call sources,client/lib))
$(BUILD)/libcli.a: $(call objects,$(filter-out client/cli/main.c,$(call sources,client/cli client/files)))

$(BUILD)/%.a:
	@rm -f $@
	@$(AR) qcs $@ $^

$(BUILD)/tensord: $(BUILD)/daemon/main.o $(BUILD)/libdaemon.a $(BUILD)/libcommon.a
	@echo "LD $@"
	@$(LINK) -o $@ $^ $(DAEMON_LIBS)

$(BUILD)/tensorctl: $(BUILD)/client/cli/main.o $(BUILD)/libcli.a $(BUILD)/libclient.a \
		$(BUILD)/libcommon.a
	@echo "LD $@"
	@$(LINK) -o $@ $^ $(COMMON_LIBS)

-include $(shell find $(addprefix $(BUILD)/,common daemon client proto tests) -name '*.d' 2>/dev/null)

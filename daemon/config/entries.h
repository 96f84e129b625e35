/* What the user wrote and where, before it means anything. A later source replaces an earlier one.
 *
 * The entries are a JSON object, which serves as a map that keeps its order:
 * {SECTION: {KEY: {"name", "value", "origin", "file"}}}. Known sections and keys are spelled as in
 * keys.c. A peer's KEY is in lower case, and its "name" as it was written. */
#pragma once

#include "common/error.h"

#include <jansson.h>

#define SECTION_PEERS "peers"
#define SECTION_NAMESPACE "namespace " /* and its name */

struct config_entry {
    const char *value;
    const char *origin; /* "tensord.ini:12", "--set tcp.streams", "RDMA_MTU" */
    const char *file;   /* or NULL */
};

/* The section with this title, which is added if it is new. A wrong title is told the nearest. */
const char *entries_open_section(json_t *entries, const char *title, struct error *error);

/* Takes a result of entries_open_section. A file may not give one key two values. */
bool entries_set(json_t *entries, const char *section, const char *name, struct config_entry entry,
                 struct error *error);

/* All NULL for NULL. */
struct config_entry entry_of(const json_t *object);

/* "SECTION.KEY=VALUE", "peers.NAME=ADDRESS" or "namespace.NAME.KEY=VALUE". */
bool entries_add_override(json_t *entries, const char *text, struct error *error);

bool entries_add_variables(json_t *entries, struct error *error);

/* entry_unwrap for a value. Users and groups keep their quotes, since a name may have spaces. */
char *entry_value(const char *section, char *text);

bool entries_is_namespace(const char *section);

/* Cuts off, in place, the spaces around `text`, and then one pair of quotes around all of it. */
char *entry_unwrap(char *text);

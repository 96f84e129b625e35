/* A table's entry in PyTorch's own style, and as JSON. */
#pragma once

#include "common/callstack/table.h"

#include <jansson.h>
#include <stdio.h>

/* What PyTorch prints for the handle, but with control characters escaped. */
void traceback_print(FILE *stream, const struct debug_table *table,
                     const struct table_entry *entry);

/* {"handle", "op", "module_path", "hierarchy", "frames"}. NULL without memory. */
json_t *traceback_json(const struct debug_table *table, const struct table_entry *entry);

/* What Jansson lacks for text that came from outside. */
#pragma once

#include "common/util.h"

#include <jansson.h>

/* A JSON string for any bytes: invalid UTF-8 becomes U+FFFD. NULL without memory. */
json_t *json_of_bytes(struct bytes text);

/* The same for a C string. NULL gives JSON's null. */
json_t *json_of_string(const char *text);

/* As json_dumpf and json_dumps, but whatever a terminal would act on is escaped: DEL, C1 controls,
 * line separators and direction overrides. Use them for all JSON that a person may see. */
bool json_print(FILE *stream, const json_t *value, size_t flags);
char *json_to_text(const json_t *value, size_t flags);

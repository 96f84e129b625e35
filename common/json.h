/* What Jansson lacks for text that came from outside. */
#pragma once

#include "common/util.h"

#include <jansson.h>

/* A JSON string for any bytes: invalid UTF-8 becomes U+FFFD. NULL without memory. */
json_t *json_of_bytes(struct bytes text);

/* The same for a C string. NULL gives JSON's null. */
json_t *json_of_string(const char *text);

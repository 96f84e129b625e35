/* The list of checks that `tensorctl doctor` prints. */
#pragma once

#include "common/util.h"

#include <jansson.h>

/* Appends {"check", "ok", "detail", "remedy"}. A check has passed if `remedy` is NULL. */
PRINTF_LIKE(4)
void checks_add(json_t *checks, const char *name, const char *remedy, const char *detail_format,
                ...);

/* What other commands show of the table. */
#pragma once

#include <jansson.h>

/* The table of `tensorctl namespaces`. The heading may be NULL. */
void print_namespaces(const char *heading, const json_t *rows);

/* Who waits for whom across hosts, for `waits --peers`. */
#pragma once

#include <jansson.h>

/* Adds "deadlocks" and "chains" to a survey of hosts. docs/cli.md has their fields. */
void wait_chains_find(json_t *survey);

void wait_chains_print(const json_t *survey);

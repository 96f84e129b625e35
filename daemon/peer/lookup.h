/* Looking a host name up. The C library blocks until a name server answers, so each look-up has a
 * thread of its own: a slow name then delays neither another name, nor a stop or an upgrade. */
#pragma once

#include "common/address.h"

struct addrinfo;
struct lookup;

/* Fails as RESOURCE_EXHAUSTED while hundreds of others are unanswered. */
struct lookup *lookup_start(const struct address *address, struct error *error);

/* Becomes readable when the answer is there. */
int lookup_fd(const struct lookup *lookup);

/* As getaddrinfo, or EAI_AGAIN if there is no answer yet. The candidates last until lookup_free. */
int lookup_result(struct lookup *lookup, const struct addrinfo **candidates);

/* It never waits. Accepts NULL. */
void lookup_free(struct lookup *lookup);

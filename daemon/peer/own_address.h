/* The address by which other hosts reach a daemon whose settings do not say. */
#pragma once

#include "common/address.h"

/* `bound` itself, unless that is every address. Then the host's name, if it leads to more than
 * loopback; or else the address of an interface, by preference the default route's. It may wait a
 * second for a name server, so call it only at the start. */
struct address own_address_find(const struct address *bound);

/* Which NUMA nodes are near each adapter, as hwloc sees this host. Near means on the same socket:
 * the link between sockets is the narrow one, and a socket's sub-nodes often have no adapter.
 *
 * A set of nodes has a bit for each node number. Whatever is not known counts as near. */
#pragma once

#include "common/error.h"

#include <stdint.h>

#define ALL_NODES UINT64_MAX

struct locality;

/* Reads sysfs for up to a second, so it is for a worker. It knows the adapters that exist now.
 * Returns NULL, with the reason and its remedy, if the host has several nodes and hwloc is missing
 * or fails. HWLOC_XMLFILE names a topology to use in place of the host's. */
struct locality *locality_load(struct error *why_not);

/* Accepts NULL. */
void locality_free(struct locality *locality);

/* Any thread. Accepts NULL. */
uint64_t locality_nodes_near(const struct locality *locality, const char *device);

/* The node of the page at `address`, as a set. It faults the page in. Any thread. */
uint64_t locality_node_of(const void *address);

/* A client's debug tables, which stay for as long as anything may still name its code. */
#pragma once

#include "daemon/local/client.h"
#include "daemon/report/debug_ticket.h"

struct client_table {
    struct ordered_node node; /* by its number */
    struct debug_ticket *ticket;
    struct table_share *share; /* NULL until it has loaded */
    size_t charged;
};

static inline struct client_table *client_table_of(struct ordered_node *node)
{
    return ORDERED_OWNER(node, struct client_table, node);
}

/* NULL while it loads, or if that failed. */
static inline const struct debug_table *client_table_decoded(const struct client_table *table)
{
    const char *problem;
    return table->ticket ? debug_ticket_table(table->ticket, &problem) : NULL;
}

/* With no ticket yet. NULL without memory. */
struct client_table *client_table_new(struct client *client, uint32_t number);

/* Once its ticket has loaded: counts it against its user's share, whatever the limit. */
void client_table_count(struct client *client, struct client_table *table);

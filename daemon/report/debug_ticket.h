/* What a ticket stands for, to the code that decodes a stack. Loop thread only. */
#pragma once

#include "common/callstack/table.h"
#include "daemon/report/debug_store.h"

/* The table; or NULL, and then `problem` says why, for as long as the ticket lasts. */
const struct debug_table *debug_ticket_table(const struct debug_ticket *ticket,
                                             const char **problem);

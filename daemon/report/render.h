/* One failure as text and as JSON. Each function returns NULL without memory, and the caller frees
 * what it returns. */
#pragma once

#include "daemon/report/call_stack.h"

/* Either stack is NULL if that side had none. */
struct report_parts {
    const struct failure *failure;
    const struct call_stack *reader;
    const struct call_stack *producer;
};

/* Escaped lines, all but the first indented, and no final line break. */
char *render_text(const struct report_parts *parts);

json_t *render_json(const struct report_parts *parts);

/* The same, encoded. It reuses the stacks' encodings, which are most of the work. */
char *render_json_text(const struct report_parts *parts);

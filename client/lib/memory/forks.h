/* What a parent knows of its forked children, which see the shared memory that it had. */
#pragma once

#include "common/byte_queue.h"

/* How often this process has forked, from the first call on. Any thread. */
unsigned forks_count(void);

/* Tells when children have ended: each inherits the write end of a pipe, which closes when it exits
 * or executes another program. One thread at a time. All zeros watches nothing. */
struct child_watch {
    bool is_open;
    int pipe[2];                 /* for the children to come */
    unsigned forks;              /* when it was made */
    struct byte_queue read_ends; /* of pipes that only children can still write to */
};

/* Watches the children that are forked from now on, if a pipe can be had. */
void child_watch_open(struct child_watch *watch);

/* Whether any of those is alive. */
bool child_watch_has_children(struct child_watch *watch);

void child_watch_release(struct child_watch *watch);

/* Lets a publication's bytes move in memory without its readers noticing. */
#include "daemon/rendezvous/removal.h"

bool rendezvous_next_tensor(struct caller *caller, uint64_t *birth,
                            const struct range_list **ranges)
{
    const struct publication *publication =
        publication_in_caller(ordered_at_or_after(&caller->publications, 0, *birth + 1));
    if (!publication)
        return false;
    *birth = publication_birth(publication);
    bool can_move = publication->state != PUBLICATION_ENDED && !publication->old_ranges &&
                    !publication->gpu && !publication_is_doomed(publication);
    *ranges = can_move ? publication->ranges : NULL;
    return true;
}

void rendezvous_move_tensor(struct rendezvous *rv, struct caller *caller, uint64_t birth,
                            struct range_list *ranges)
{
    struct publication *publication =
        publication_in_caller(ordered_find(&caller->publications, 0, birth));
    if (!publication || publication->old_ranges) {
        rv->io->free_ranges(ranges);
        return;
    }
    struct range_list *old = publication->ranges;
    publication->ranges = ranges;
    publication->old_range_holders = publication->holder_count;
    if (publication->holder_count)
        publication->old_ranges = old;
    else
        rv->io->free_ranges(old);
}

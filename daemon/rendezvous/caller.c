/* A caller has gone. `gone_at` takes effect at once: its receives ask for nothing and use no share,
 * and what dies with it is doomed. A sweep then ends them one by one. */
#include "daemon/rendezvous/receive.h"
#include "daemon/rendezvous/removal.h"

struct caller_cleanup {
    struct sweep sweep;
    struct caller *caller;
    bool has_ended_receives;
    uint64_t next_tag;
    uint64_t next_birth;
};

static bool break_one_promise(struct rendezvous *rv, struct caller *caller)
{
    struct rule *promise = promise_in_caller(ordered_first(&caller->promises));
    if (promise && !removals_relieve(rv, caller->account))
        promise_break_if_abandoned(rv, promise);
    return promise != NULL;
}

static bool cancel_one_receive(struct caller_cleanup *cleanup)
{
    struct receive *receive = cleanup->has_ended_receives
                                  ? NULL
                                  : receive_in_caller(ordered_at_or_after(
                                        &cleanup->caller->receives, 0, cleanup->next_tag));
    cleanup->has_ended_receives = !receive || receive_tag(receive) == UINT64_MAX;
    if (!receive)
        return false;
    cleanup->next_tag = receive_tag(receive) + 1;
    receive_abandon(receive);
    return true;
}

static bool orphan_one_publication(struct rendezvous *rv, struct caller_cleanup *cleanup)
{
    struct publication *publication = publication_in_caller(
        ordered_at_or_after(&cleanup->caller->publications, 0, cleanup->next_birth));
    if (!publication)
        return false;
    cleanup->next_birth = publication_birth(publication) + 1;
    publication_orphan(rv, publication);
    return true;
}

static bool step(struct rendezvous *rv, struct sweep *sweep)
{
    struct caller_cleanup *cleanup = (struct caller_cleanup *)sweep;
    return break_one_promise(rv, cleanup->caller) || cancel_one_receive(cleanup) ||
           orphan_one_publication(rv, cleanup);
}

static void finish(struct rendezvous *rv, struct sweep *sweep)
{
    (void)rv;
    caller_unref(((struct caller_cleanup *)sweep)->caller);
}

void rendezvous_caller_gone(struct rendezvous *rv, struct caller *caller, const char *how)
{
    if (caller->gone_at)
        return;
    caller->gone_at = ++rv->sequence;
    caller->how_gone = how;
    caller->references++;
    struct caller_cleanup cleanup = {.sweep = {.step = step, .finish = finish}, .caller = caller};
    sweep_run_copy(rv, &cleanup.sweep, sizeof(cleanup));
}

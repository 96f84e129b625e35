/* Says why a key cannot be served, for a reader that gives up on it. */
#include "common/text.h"
#include "daemon/rendezvous/access.h"
#include "daemon/rendezvous/removal.h"
#include "daemon/rendezvous/serve.h"

#include <inttypes.h>
#include <stdarg.h>

#define STEPS_SHOWN 4 /* on each side of the one asked for */

/* Searching many names for a misspelling takes a millisecond, so frequent failures search few. */
#define WIDE_SEARCH_NAMES 2048
#define NARROW_SEARCH_NAMES 8
#define WIDE_SEARCH_SPACES 256
#define WIDE_SEARCH_INTERVAL (20 * MILLISECOND)

PRINTF_LIKE(2) static void say(struct diagnosis *diagnosis, const char *format, ...)
{
    char more[ERROR_MESSAGE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(more, sizeof(more), format, arguments);
    va_end(arguments);
    error_set(&diagnosis->account, STATUS_NOT_FOUND, "%s%s", diagnosis->account.message, more);
}

static void tell_claim(const struct publication *publication, struct diagnosis *diagnosis)
{
    say(diagnosis, "it is published, but already taken");
    const struct serve *serve;
    LIST_FOREACH (serve, &publication->holders, link_in_publication) {
        if (serve->has_claim) {
            say(diagnosis, " by %s on %s, who has not confirmed it yet",
                account_name(serve->account), serve->peer->name);
            break;
        }
    }
    diagnosis->site = &publication->site;
    diagnosis->role = ROLE_PUBLISHED;
}

static void tell_record(const struct gone_key *record, int64_t time, struct diagnosis *diagnosis)
{
    static const char *const fates[] = {
        [RELEASE_READ] = "was already taken", [RELEASE_DECLINED] = "was declined",
        [RELEASE_EXPIRED] = "expired",        [RELEASE_DROPPED] = "was dropped",
        [RELEASE_STOPPED] = "was dropped",
    };
    say(diagnosis, "it %s", fates[record->reason]);
    if (record->user[0])
        say(diagnosis, " by %s on %s", record->user, record->host);
    say(diagnosis, " %s ago", text_of_duration(time - record->time).text);
}

static void tell_steps(struct ordered_set *steps, int64_t wanted, const char *lead,
                       struct diagnosis *diagnosis)
{
    struct ordered_node *node = ordered_at_or_after(steps, wanted, 0);
    if (!node)
        node = ordered_last(steps);
    if (!node)
        return;
    for (int back = 0; back < STEPS_SHOWN && ordered_previous(node); back++)
        node = ordered_previous(node);
    say(diagnosis, "; %s %s", lead, ordered_previous(node) ? "..., " : "");
    for (int shown = 0; node && shown < 2 * STEPS_SHOWN; shown++, node = ordered_next(node))
        say(diagnosis, "%s%" PRId64, shown ? ", " : "", node->major);
    if (node)
        say(diagnosis, ", ...");
}

static bool was_ever_published(const struct name *name)
{
    return name->publication_count || !ordered_is_empty(&name->records);
}

static bool may_search_widely(struct rendezvous *rv)
{
    int64_t time = now(rv);
    bool is_wide = !rv->last_wide_search || time - rv->last_wide_search >= WIDE_SEARCH_INTERVAL;
    if (is_wide)
        rv->last_wide_search = time;
    return is_wide;
}

/* The same name in another namespace that the reader may read. */
static const struct name *find_elsewhere(const struct serve *serve, struct bytes groups, int most)
{
    struct rendezvous *rv = serve->rv;
    struct name *first = name_at_or_after(rv, &(struct tensor_key){0});
    for (; first && most-- > 0;
         /* No name of UTF-8 comes after this one. */
         first =
             name_at_or_after(rv, &(struct tensor_key){first->space, bytes_of_string("\xFF"), 0})) {
        struct tensor_key key = {first->space, serve->name->text, 0};
        const struct name *name = name_find(rv, &key);
        struct error denial;
        if (name && name->publication_count &&
            key_admit(rv->settings, &key, false, serve->account->name, groups, &denial))
            return name;
    }
    return NULL;
}

static const struct name *find_close_name(struct name *wanted, bool is_wide)
{
    const struct name *best = NULL;
    unsigned limit = wanted->text.size < 3 ? 0 : wanted->text.size < 6 ? 1 : 2;
    struct name *(*const directions[])(struct name *) = {name_previous, name_next};
    for (size_t i = 0; i < ARRAY_SIZE(directions); i++) {
        struct name *name = wanted;
        for (int left = is_wide ? WIDE_SEARCH_NAMES : NARROW_SEARCH_NAMES; left && limit; left--) {
            name = directions[i](name);
            if (!name || !bytes_equal(name->space, wanted->space))
                break;
            unsigned distance = text_distance(name->text, wanted->text, limit);
            if (distance <= limit && was_ever_published(name)) {
                best = name;
                limit = distance - 1;
            }
        }
    }
    return best;
}

static void tell_absence(const struct serve *serve, struct bytes groups,
                         struct diagnosis *diagnosis)
{
    struct name *name = serve->name;
    int64_t step = serve->step;
    if (was_ever_published(name)) {
        say(diagnosis,
            serve->options.newest ? "no step at or after %" PRId64 " is free to read"
                                  : "step %" PRId64 " was never published",
            step);
        tell_steps(&name->publications, step, "it is published for other steps:", diagnosis);
        tell_steps(&name->records, step, "it was published for steps that are gone:", diagnosis);
        return;
    }
    say(diagnosis, "it was never published");
    bool is_wide = may_search_widely(serve->rv);
    const struct name *elsewhere =
        find_elsewhere(serve, groups, is_wide ? WIDE_SEARCH_SPACES : NARROW_SEARCH_NAMES);
    if (elsewhere)
        say(diagnosis, " in this namespace, but is in \"%.*s\"", BYTES_FORMAT(elsewhere->space));
    const struct name *close = find_close_name(name, is_wide);
    if (close)
        say(diagnosis, "; did you mean \"%.*s\"?", BYTES_FORMAT(close->text));
}

void diagnose(const struct serve *serve, struct bytes groups, struct diagnosis *diagnosis)
{
    struct rendezvous *rv = serve->rv;
    struct name *name = serve->name;
    int64_t step = serve->step;
    bool newest = serve->options.newest;
    diagnosis->origin = NO_ORIGIN;
    diagnosis->account.message[0] = '\0';
    diagnosis->site = NULL;
    diagnosis->role = ROLE_PUBLISHED;

    const struct publication *publication = newest ? NULL : publication_find(name, step);
    const struct gone_key *record =
        newest ? NULL : gone_key_of(ordered_find(&name->records, step, 0));
    const struct rule *promise = rule_find(
        rv, name, step, (struct rule_search){.kinds = RULES(RULE_PROMISE), .or_later = newest});
    if (publication && publication_is_doomed(publication)) {
        say(diagnosis, "it was dropped a moment ago");
    } else if (publication) {
        tell_claim(publication, diagnosis);
    } else if (record) {
        tell_record(record, now(rv), diagnosis);
    } else if (promise) {
        say(diagnosis, "it was promised %s ago by %s (pid %" PRIu32 "), which still runs",
            text_of_duration(now(rv) - promise->since).text, promise->site.caller->process,
            promise->site.caller->pid);
        diagnosis->site = &promise->site;
        diagnosis->role = ROLE_PROMISED;
    } else {
        tell_absence(serve, groups, diagnosis);
    }
}

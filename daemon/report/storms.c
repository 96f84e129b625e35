#include "daemon/report/storms.h"

#include "common/json.h"
#include "common/text.h"
#include "daemon/report/log.h"

#include <bsd/sys/queue.h>
#include <ctype.h>
#include <event2/event.h>
#include <inttypes.h>
#include <stdlib.h>
#include <xxhash.h>

#define WORDING_SIZE 256
#define NAMED_SHOWN 160
#define COUNTS_PER_TURN 32 /* of the loop: logging one takes tens of microseconds */

struct storm {
    struct ordered_node by_likeness; /* the sites, then the wording */
    TAILQ_ENTRY(storm) link;
    uint64_t number;
    enum status status;
    uint64_t count;    /* with the first */
    uint64_t logged;   /* how many of those the log has told of */
    int64_t logged_at; /* when it last did */
    int64_t last_at;
    struct log_time last_time;
    int64_t last_step;
    char last_name[NAMED_SHOWN + 1];
    char message[NAMED_SHOWN + 1];
};

struct storms {
    struct context *context;
    struct recent *recent;
    struct event *timer; /* pending only while there are storms */
    struct ordered_set by_likeness;
    TAILQ_HEAD(, storm) by_last_failure;
    size_t count;
};

static uint64_t mix(uint64_t hash, struct bytes text)
{
    return XXH3_64bits_withSeed(text.data, text.size, hash);
}

static int64_t hash_sites(const struct storms *storms, const struct report_parts *parts)
{
    const struct failure *failure = parts->failure;
    uint64_t numbers[] = {failure->status, parts->reader ? parts->reader->likeness : 0,
                          parts->producer ? parts->producer->likeness : 0};
    uint64_t hash = XXH3_64bits_withSeed(numbers, sizeof(numbers), storms->context->boot);
    hash = mix(hash, bytes_of_string(failure->phase));
    hash = mix(hash, bytes_of_string(failure->source));
    hash = mix(hash, bytes_of_string(failure->destination));
    return (int64_t)mix(mix(hash, failure->reader), failure->producer);
}

/* Adds the letters of `text`, but none between quotes, and not the unit after a number. */
static uint64_t mix_words(uint64_t hash, struct bytes text)
{
    uint8_t words[WORDING_SIZE];
    size_t size = 0;
    bool is_quoted = false;
    bool in_quantity = false;
    for (size_t i = 0; i < text.size && size < sizeof(words); i++) {
        uint8_t byte = text.data[i];
        bool is_letter = isalpha(byte) || byte >= 0x80;
        bool precedes_unit = byte == ' ' && i > 0 && isdigit(text.data[i - 1]);
        is_quoted ^= byte == '"';
        in_quantity = isdigit(byte) || (in_quantity && (is_letter || precedes_unit));
        if (is_letter && !is_quoted && !in_quantity)
            words[size++] = byte;
    }
    return mix(hash, (struct bytes){words, size});
}

static uint64_t hash_wording(const struct failure *failure)
{
    return mix_words(mix_words(0, failure->message), failure->peer_view);
}

static struct storm *find_storm(struct storms *storms, const struct report_parts *parts)
{
    int64_t sites = hash_sites(storms, parts);
    uint64_t wording = hash_wording(parts->failure);
    struct ordered_node *node = ordered_at_or_after(&storms->by_likeness, sites, 0);
    for (size_t seen = 1; node && node->major == sites; node = ordered_next(node), seen++)
        if (node->minor == wording || seen == STORM_WORDINGS_MAX)
            return ORDERED_OWNER(node, struct storm, by_likeness);
    return NULL;
}

static void update_report(struct storms *storms, const struct storm *storm)
{
    if (storm->count > 1)
        recent_set_count(storms->recent, storm->number, storm->count, &storm->last_time);
}

static char *summary_text(const struct storm *storm)
{
    char *text = NULL;
    size_t size;
    FILE *stream = open_memstream(&text, &size);
    if (!stream)
        return NULL;
    uint64_t more = storm->count - storm->logged;
    fprintf(stream, "%" PRIu64 " more transfer%s failed alike in %s: %s: ", more,
            more == 1 ? "" : "s", text_of_duration(storm->last_at - storm->logged_at).text,
            status_name(storm->status));
    text_print_escaped(stream, bytes_of_string(storm->message));
    fputs("; the last was \"", stream);
    text_print_escaped(stream, bytes_of_string(storm->last_name));
    fprintf(stream, "\" step %" PRId64, storm->last_step);
    fclose(stream);
    return text;
}

static void log_count(struct storm *storm, int64_t now)
{
    if (storm->count == storm->logged)
        return;
    char *text = summary_text(storm);
    json_t *fields =
        json_pack("{ss so sI sI so sI}", "status", status_name(storm->status), "message",
                  json_of_string(storm->message), "more",
                  (json_int_t)(storm->count - storm->logged), "count", (json_int_t)storm->count,
                  "name", json_of_string(storm->last_name), "step", (json_int_t)storm->last_step);
    if (text)
        log_with_fields(level_of_failure(storm->status), text, "storm", fields);
    json_decref(fields);
    free(text);
    storm->logged = storm->count;
    storm->logged_at = now;
}

static void end_storm(struct storms *storms, struct storm *storm)
{
    log_count(storm, 0);
    update_report(storms, storm);
    ordered_remove(&storms->by_likeness, &storm->by_likeness);
    TAILQ_REMOVE(&storms->by_last_failure, storm, link);
    storms->count--;
    free(storm);
}

static void arm_timer(struct storms *storms)
{
    struct timeval delay = timeval_of(STORM_QUIET / 4);
    if (storms->count && !evtimer_pending(storms->timer, NULL))
        evtimer_add(storms->timer, &delay);
}

static void review_storms(evutil_socket_t fd, short events, void *argument)
{
    (void)fd;
    (void)events;
    struct storms *storms = argument;
    int64_t now = monotonic_now();
    struct storm *storm;
    struct storm *next;
    int logged = 0;
    TAILQ_FOREACH_SAFE (storm, &storms->by_last_failure, link, next) {
        bool is_over = now - storm->last_at >= STORM_QUIET;
        if (!is_over && now - storm->logged_at < STORM_SUMMARY)
            continue;
        if (storm->count != storm->logged && ++logged > COUNTS_PER_TURN) {
            evtimer_add(storms->timer, &(struct timeval){.tv_usec = 1000});
            return;
        }
        if (is_over)
            end_storm(storms, storm);
        else
            log_count(storm, now);
    }
    arm_timer(storms);
}

static void copy_shown(char *output, struct bytes text)
{
    text = utf8_cut(text, NAMED_SHOWN);
    if (text.size)
        memcpy(output, text.data, text.size);
    output[text.size] = '\0';
}

bool storms_absorb(struct storms *storms, const struct report_parts *parts)
{
    struct storm *storm = find_storm(storms, parts);
    if (!storm)
        return false;
    storm->count++;
    storm->last_at = monotonic_now();
    storm->last_time = log_time_now();
    storm->last_step = parts->failure->key.step;
    copy_shown(storm->last_name, parts->failure->key.name);
    copy_shown(storm->message, parts->failure->message);
    TAILQ_REMOVE(&storms->by_last_failure, storm, link);
    TAILQ_INSERT_TAIL(&storms->by_last_failure, storm, link);
    return true;
}

void storms_watch(struct storms *storms, const struct report_parts *parts, uint64_t number)
{
    if (storms->count == STORMS_MAX)
        end_storm(storms, TAILQ_FIRST(&storms->by_last_failure));
    struct storm *storm = malloc(sizeof(*storm));
    if (!storm)
        return;
    int64_t now = monotonic_now();
    *storm = (struct storm){.number = number,
                            .status = parts->failure->status,
                            .count = 1,
                            .logged = 1,
                            .logged_at = now,
                            .last_at = now};
    ordered_insert(&storms->by_likeness, &storm->by_likeness, hash_sites(storms, parts),
                   hash_wording(parts->failure));
    TAILQ_INSERT_TAIL(&storms->by_last_failure, storm, link);
    storms->count++;
    arm_timer(storms);
}

void storms_update_recent(struct storms *storms)
{
    struct storm *storm;
    TAILQ_FOREACH (storm, &storms->by_last_failure, link)
        update_report(storms, storm);
}

struct storms *storms_new(struct context *context, struct recent *recent)
{
    struct storms *storms = calloc(1, sizeof(*storms));
    if (!storms)
        return NULL;
    storms->context = context;
    storms->recent = recent;
    TAILQ_INIT(&storms->by_last_failure);
    storms->timer = evtimer_new(context->base, review_storms, storms);
    if (storms->timer)
        return storms;
    free(storms);
    return NULL;
}

void storms_free(struct storms *storms)
{
    if (!storms)
        return;
    struct storm *storm;
    struct storm *next;
    TAILQ_FOREACH_SAFE (storm, &storms->by_last_failure, link, next)
        end_storm(storms, storm);
    event_free(storms->timer);
    free(storms);
}

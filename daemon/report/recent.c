#include "daemon/report/recent.h"

#include "common/json.h"

#include <inttypes.h>
#include <stdlib.h>

struct kept {
    struct ordered_node by_number;
    char *members; /* the report's JSON, without its braces */
    uint64_t count;
    struct log_time last_time;
    size_t size;
    struct bytes reader;
    struct bytes producer;
    uint8_t names[];
};

static struct kept *kept_of(struct ordered_node *node)
{
    return ORDERED_OWNER(node, struct kept, by_number);
}

static void forget(struct recent *recent, struct kept *kept)
{
    ordered_remove(&recent->reports, &kept->by_number);
    recent->count--;
    recent->bytes -= kept->size;
    free(kept->members);
    free(kept);
}

static void trim_owner(struct recent *recent, const struct kept *newest)
{
    size_t count = 1;
    size_t bytes = newest->size;
    for (struct kept *kept = kept_of(ordered_last(&recent->reports)), *older; kept; kept = older) {
        older = kept_of(ordered_previous(&kept->by_number));
        if (!bytes_equal(kept->reader, newest->reader) ||
            !bytes_equal(kept->producer, newest->producer))
            continue;
        bytes += kept->size;
        if (++count > RECENT_PER_OWNER || bytes > RECENT_BYTES_PER_OWNER)
            forget(recent, kept);
    }
}

static struct bytes copy_name(uint8_t *output, struct bytes name)
{
    if (name.size)
        memcpy(output, name.data, name.size);
    return (struct bytes){output, name.size};
}

uint64_t recent_add(struct recent *recent, const struct failure *failure, const json_t *report)
{
    size_t names_size = failure->reader.size + failure->producer.size;
    struct kept *kept = malloc(sizeof(*kept) + names_size);
    const char *time = json_string_value(json_object_get(report, "time"));
    if (!kept || !time || !(kept->members = json_to_text(report, LOG_JSON_FLAGS | JSON_EMBED))) {
        free(kept);
        return 0;
    }
    kept->count = 1;
    snprintf(kept->last_time.text, sizeof(kept->last_time.text), "%s", time);
    kept->size = strlen(kept->members) + names_size;
    kept->reader = copy_name(kept->names, failure->reader);
    kept->producer = copy_name(kept->names + failure->reader.size, failure->producer);

    trim_owner(recent, kept);
    while (recent->count &&
           (recent->count >= RECENT_MAX || recent->bytes + kept->size > RECENT_BYTES_MAX))
        forget(recent, kept_of(ordered_first(&recent->reports)));
    ordered_insert(&recent->reports, &kept->by_number, 0, ++recent->last_number);
    recent->count++;
    recent->bytes += kept->size;
    return recent->last_number;
}

void recent_set_count(struct recent *recent, uint64_t number, uint64_t count,
                      const struct log_time *last_time)
{
    struct kept *kept = kept_of(ordered_find(&recent->reports, 0, number));
    if (kept) {
        kept->count = count;
        kept->last_time = *last_time;
    }
}

static bool may_read(const struct kept *kept, struct bytes user)
{
    return user.size && (bytes_equal(kept->reader, user) || bytes_equal(kept->producer, user));
}

void recent_print(FILE *stream, struct recent *recent, const char *user)
{
    const char *separator = "";
    fputc('[', stream);
    for (struct ordered_node *at = ordered_first(&recent->reports); at; at = ordered_next(at)) {
        const struct kept *kept = kept_of(at);
        if (user && !may_read(kept, bytes_of_string(user)))
            continue;
        fprintf(stream, "%s{%s,\"count\":%" PRIu64 ",\"last_time\":\"%s\"}", separator,
                kept->members, kept->count, kept->last_time.text);
        separator = ",";
    }
    fputc(']', stream);
}

void recent_clear(struct recent *recent)
{
    while (recent->count)
        forget(recent, kept_of(ordered_first(&recent->reports)));
}

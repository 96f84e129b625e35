#include "daemon/report/recent.h"

#include <stdlib.h>

struct kept {
    struct ordered_node by_number;
    json_t *report;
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
    json_decref(kept->report);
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

uint64_t recent_add(struct recent *recent, const struct failure *failure, json_t *report,
                    size_t size)
{
    size_t names_size = failure->reader.size + failure->producer.size;
    struct kept *kept = malloc(sizeof(*kept) + names_size);
    if (!kept)
        return 0;
    kept->report = json_incref(report);
    kept->size = size + names_size;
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

json_t *recent_find(struct recent *recent, uint64_t number)
{
    struct kept *kept = kept_of(ordered_find(&recent->reports, 0, number));
    return kept ? kept->report : NULL;
}

static bool may_read(const struct kept *kept, struct bytes user)
{
    return user.size && (bytes_equal(kept->reader, user) || bytes_equal(kept->producer, user));
}

json_t *recent_list(struct recent *recent, const char *user)
{
    json_t *list = json_array();
    for (struct ordered_node *at = ordered_first(&recent->reports); at; at = ordered_next(at))
        if (!user || may_read(kept_of(at), bytes_of_string(user)))
            json_array_append(list, kept_of(at)->report);
    return list;
}

void recent_clear(struct recent *recent)
{
    while (recent->count)
        forget(recent, kept_of(ordered_first(&recent->reports)));
}

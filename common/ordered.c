#include "common/ordered.h"

static inline int compare(const struct ordered_node *a, const struct ordered_node *b)
{
    if (a->major != b->major)
        return a->major < b->major ? -1 : 1;
    return a->minor < b->minor ? -1 : a->minor > b->minor;
}

RB_GENERATE_INTERNAL(ordered_set, ordered_node, links, compare, __attribute__((unused)) static)

bool ordered_insert(struct ordered_set *set, struct ordered_node *node, int64_t major,
                    uint64_t minor)
{
    node->major = major;
    node->minor = minor;
    return RB_INSERT(ordered_set, set, node) == NULL;
}

void ordered_remove(struct ordered_set *set, struct ordered_node *node)
{
    RB_REMOVE(ordered_set, set, node);
}

struct ordered_node *ordered_find(struct ordered_set *set, int64_t major, uint64_t minor)
{
    struct ordered_node key = {.major = major, .minor = minor};
    return RB_FIND(ordered_set, set, &key);
}

struct ordered_node *ordered_at_or_after(struct ordered_set *set, int64_t major, uint64_t minor)
{
    struct ordered_node key = {.major = major, .minor = minor};
    return RB_NFIND(ordered_set, set, &key);
}

struct ordered_node *ordered_first(struct ordered_set *set)
{
    return RB_MIN(ordered_set, set);
}

struct ordered_node *ordered_last(struct ordered_set *set)
{
    return RB_MAX(ordered_set, set);
}

struct ordered_node *ordered_next(struct ordered_node *node)
{
    return RB_NEXT(ordered_set, NULL, node);
}

struct ordered_node *ordered_previous(struct ordered_node *node)
{
    return RB_PREV(ordered_set, NULL, node);
}

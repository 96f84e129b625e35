#include "common/ordered.h"

static inline int compare(const struct ordered_node *a, const struct ordered_node *b)
{
    if (a->major != b->major)
        return a->major < b->major ? -1 : 1;
    return a->minor < b->minor ? -1 : a->minor > b->minor;
}

RB_GENERATE_INTERNAL(ordered_tree, ordered_node, links, compare, __attribute__((unused)) static)

bool ordered_insert(struct ordered_set *set, struct ordered_node *node, int64_t major,
                    uint64_t minor)
{
    node->major = major;
    node->minor = minor;
    if (set->last && compare(node, set->last) > 0) {
        RB_SET(node, set->last, links);
        RB_RIGHT(set->last, links) = node;
        ordered_tree_RB_INSERT_COLOR(&set->tree, node);
        set->last = node;
        return true;
    }
    if (RB_INSERT(ordered_tree, &set->tree, node))
        return false;
    if (!set->first || compare(node, set->first) < 0)
        set->first = node;
    if (!set->last)
        set->last = node;
    return true;
}

void ordered_remove(struct ordered_set *set, struct ordered_node *node)
{
    if (set->first == node)
        set->first = ordered_next(node);
    if (set->last == node)
        set->last = ordered_previous(node);
    RB_REMOVE(ordered_tree, &set->tree, node);
}

struct ordered_node *ordered_find(struct ordered_set *set, int64_t major, uint64_t minor)
{
    struct ordered_node key = {.major = major, .minor = minor};
    if (!set->last || compare(&key, set->last) > 0)
        return NULL;
    return compare(&key, set->first) == 0 ? set->first : RB_FIND(ordered_tree, &set->tree, &key);
}

struct ordered_node *ordered_at_or_after(struct ordered_set *set, int64_t major, uint64_t minor)
{
    struct ordered_node key = {.major = major, .minor = minor};
    return RB_NFIND(ordered_tree, &set->tree, &key);
}

struct ordered_node *ordered_next(struct ordered_node *node)
{
    return RB_NEXT(ordered_tree, NULL, node);
}

struct ordered_node *ordered_previous(struct ordered_node *node)
{
    return RB_PREV(ordered_tree, NULL, node);
}

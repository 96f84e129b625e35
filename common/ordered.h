/* An intrusive ordered set, keyed by two numbers. It never allocates, so it never fails. */
#pragma once

#include "common/util.h"

#include <bsd/sys/tree.h>

struct ordered_node {
    RB_ENTRY(ordered_node) links;
    int64_t major;
    uint64_t minor;
};

/* All zeros is an empty set. Keys mostly rise and leave oldest first, so the ends are kept at hand.
 */
struct ordered_set {
    RB_HEAD(ordered_tree, ordered_node) tree;
    struct ordered_node *first;
    struct ordered_node *last;
};

/* The object that holds `node`, or NULL for NULL. */
#define ORDERED_OWNER(node, type, member) ((type *)ordered_owner(node, offsetof(type, member)))

static inline void *ordered_owner(struct ordered_node *node, size_t offset)
{
    return node ? (char *)node - offset : NULL;
}

static inline bool ordered_is_empty(const struct ordered_set *set)
{
    return set->first == NULL;
}

static inline struct ordered_node *ordered_first(const struct ordered_set *set)
{
    return set->first;
}

static inline struct ordered_node *ordered_last(const struct ordered_set *set)
{
    return set->last;
}

/* False, and nothing changes, if the key is already there. */
bool ordered_insert(struct ordered_set *set, struct ordered_node *node, int64_t major,
                    uint64_t minor);
void ordered_remove(struct ordered_set *set, struct ordered_node *node);

/* Each returns NULL if there is no such node. */
struct ordered_node *ordered_find(struct ordered_set *set, int64_t major, uint64_t minor);
struct ordered_node *ordered_at_or_after(struct ordered_set *set, int64_t major, uint64_t minor);
struct ordered_node *ordered_next(struct ordered_node *node);
struct ordered_node *ordered_previous(struct ordered_node *node);

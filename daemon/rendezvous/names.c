#include "daemon/rendezvous/table.h"

#include <stdlib.h>

static inline int compare(const struct name *a, const struct name *b)
{
    int order = bytes_compare(a->space, b->space);
    return order ? order : bytes_compare(a->text, b->text);
}

RB_GENERATE_INTERNAL(name_tree, name, links, compare, __attribute__((unused)) static)

struct name *name_find(struct rendezvous *rv, const struct tensor_key *key)
{
    struct name wanted;
    wanted.space = key->space;
    wanted.text = key->name;
    return RB_FIND(name_tree, &rv->names, &wanted);
}

struct name *name_at_or_after(struct rendezvous *rv, const struct tensor_key *key)
{
    struct name wanted = {.space = key->space, .text = key->name};
    return RB_NFIND(name_tree, &rv->names, &wanted);
}

struct name *name_hold(struct rendezvous *rv, const struct tensor_key *key)
{
    /* A saved table comes in order, and then one comparison replaces two searches. */
    struct name *last = RB_MAX(name_tree, &rv->names);
    bool is_last =
        last && compare(&(struct name){.space = key->space, .text = key->name}, last) > 0;
    struct name *name = is_last ? NULL : name_find(rv, key);
    if (name)
        return name_ref(name);
    name = malloc(sizeof(*name) + key->space.size + key->name.size);
    if (!name)
        return NULL;
    uint8_t *space = (uint8_t *)(name + 1);
    uint8_t *text = mempcpy(space, key->space.data, key->space.size);
    if (key->name.size)
        memcpy(text, key->name.data, key->name.size);
    *name = (struct name){
        .references = 1,
        .space = {space, key->space.size},
        .text = {text, key->name.size},
    };
    if (is_last) {
        RB_SET(name, last, links);
        RB_RIGHT(last, links) = name;
        name_tree_RB_INSERT_COLOR(&rv->names, name);
    } else {
        RB_INSERT(name_tree, &rv->names, name);
    }
    return name;
}

void name_unref(struct rendezvous *rv, struct name *name)
{
    if (!name || --name->references)
        return;
    RB_REMOVE(name_tree, &rv->names, name);
    free(name);
}

struct name *name_next(struct name *name)
{
    return RB_NEXT(name_tree, NULL, name);
}

struct name *name_previous(struct name *name)
{
    return RB_PREV(name_tree, NULL, name);
}

bool name_is_under(const struct name *name, const struct tensor_key *prefix)
{
    return bytes_equal(name->space, prefix->space) && bytes_start_with(name->text, prefix->name);
}

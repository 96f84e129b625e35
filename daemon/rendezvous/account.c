#include "common/text.h"
#include "daemon/rendezvous/core.h"

#include <stdlib.h>

static inline int compare_accounts(const struct account *a, const struct account *b)
{
    return bytes_compare(a->name, b->name);
}

static inline int compare_usages(const struct space_usage *a, const struct space_usage *b)
{
    return bytes_compare(a->space, b->space);
}

RB_GENERATE_INTERNAL(account_tree, account, links, compare_accounts, __attribute__((unused)) static)
RB_GENERATE_INTERNAL(usage_tree, space_usage, links, compare_usages, __attribute__((unused)) static)

static struct bytes copy_behind(void *end_of_struct, struct bytes text)
{
    *(char *)mempcpy(end_of_struct, text.data, text.size) = '\0';
    return (struct bytes){end_of_struct, text.size};
}

void account_add_caller(struct caller *caller)
{
    caller->account->clients++;
    ordered_insert(&caller->account->callers, &caller->in_account, 0, caller->number);
}

void account_remove_caller(struct caller *caller)
{
    caller->account->clients--;
    ordered_remove(&caller->account->callers, &caller->in_account);
}

struct account *account_find(struct rendezvous *rv, struct bytes name)
{
    struct account *account = account_at_or_after(rv, name);
    return account && bytes_equal(account->name, name) ? account : NULL;
}

struct account *account_at_or_after(struct rendezvous *rv, struct bytes name)
{
    struct account wanted;
    wanted.name = name;
    return RB_NFIND(account_tree, &rv->accounts, &wanted);
}

struct account *account_next(struct account *account)
{
    return RB_NEXT(account_tree, NULL, account);
}

struct accounts_total accounts_total(struct rendezvous *rv)
{
    struct accounts_total total = {0};
    struct account *account;
    RB_FOREACH(account, account_tree, &rv->accounts)
    {
        total.tensors += account->tensors;
        total.tensor_bytes += account->tensor_bytes;
        total.most_memory_bytes = MAX(total.most_memory_bytes, account->memory_bytes);
    }
    return total;
}

struct account *account_hold(struct rendezvous *rv, struct bytes name)
{
    struct account *account = account_find(rv, name);
    if (account)
        return account_ref(account);
    account = malloc(sizeof(*account) + name.size + 1);
    if (!account)
        return NULL;
    *account = (struct account){.rv = rv, .references = 1, .name = copy_behind(account + 1, name)};
    TAILQ_INIT(&account->removals);
    for (size_t i = 0; i < ARRAY_SIZE(account->inflows); i++)
        TAILQ_INIT(&account->inflows[i].waiting);
    RB_INSERT(account_tree, &rv->accounts, account);
    return account;
}

void account_unref(struct account *account)
{
    if (!account || --account->references)
        return;
    AUDIT(!account->entries && !account->parked_requests && !account->receives &&
          !account->routes && !account->bookkeeping_bytes && !account->memory_bytes);
    free(RB_ROOT(&account->usages)); /* only the default namespace's can be left */
    RB_REMOVE(account_tree, &account->rv->accounts, account);
    free(account);
}

struct space_usage *usage_at_or_after(struct account *account, struct bytes space)
{
    struct space_usage wanted;
    wanted.space = space;
    return RB_NFIND(usage_tree, &account->usages, &wanted);
}

struct space_usage *usage_next(struct space_usage *usage)
{
    return RB_NEXT(usage_tree, NULL, usage);
}

struct space_usage *usage_after(struct account *account, struct bytes space)
{
    struct space_usage *usage = usage_at_or_after(account, space);
    return usage && bytes_equal(usage->space, space) ? usage_next(usage) : usage;
}

struct space_usage *usage_hold(struct account *account, struct bytes space)
{
    struct space_usage *usage = usage_at_or_after(account, space);
    if (!usage || !bytes_equal(usage->space, space)) {
        usage = malloc(sizeof(*usage) + space.size + 1);
        if (!usage)
            return NULL;
        *usage = (struct space_usage){.space = copy_behind(usage + 1, space)};
        RB_INSERT(usage_tree, &account->usages, usage);
    }
    usage->entries++;
    account->entries++;
    account->rv->counters->tensors++;
    return usage;
}

void usage_unref(struct account *account, struct space_usage *usage)
{
    if (!usage)
        return;
    account->entries--;
    account->rv->counters->tensors--;
    /* The default namespace's stays, which saves most publishes an allocation. */
    if (--usage->entries || bytes_equal(usage->space, account->name))
        return;
    RB_REMOVE(usage_tree, &account->usages, usage);
    free(usage);
}

void usage_add_tensor(struct account *account, struct space_usage *usage, uint64_t bytes)
{
    account->usage_count += usage->tensors++ == 0;
    usage->bytes += bytes;
    account->tensors++;
    account->tensor_bytes += bytes;
}

void usage_remove_tensor(struct account *account, struct space_usage *usage, uint64_t bytes)
{
    account->usage_count -= --usage->tensors == 0;
    usage->bytes -= bytes;
    account->tensors--;
    account->tensor_bytes -= bytes;
}

bool bookkeeping_check(const struct account *account, size_t size, struct error *error)
{
    const struct rendezvous *rv = account->rv;
    const struct limit_settings *limits = &rv->settings->limits;
    return share_check_bytes(limits,
                             (struct limit_use){"bookkeeping", limits->bookkeeping,
                                                rv->counters->bookkeeping_bytes,
                                                account->bookkeeping_bytes},
                             size, error);
}

void bookkeeping_add(struct account *account, size_t *charged, size_t size)
{
    account->rv->counters->bookkeeping_bytes += size;
    account->bookkeeping_bytes += size;
    *charged += size;
}

bool bookkeeping_charge(struct account *account, size_t *charged, size_t size, struct error *error)
{
    if (!bookkeeping_check(account, size, error))
        return false;
    bookkeeping_add(account, charged, size);
    return true;
}

void bookkeeping_refund(struct account *account, size_t *charged)
{
    account->rv->counters->bookkeeping_bytes -= *charged;
    account->bookkeeping_bytes -= *charged;
    *charged = 0;
}

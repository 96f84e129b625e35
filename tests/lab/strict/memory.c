#include "tests/lab/strict/memory.h"

#include <errno.h>
#include <inttypes.h>
#include <search.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>

#undef ibv_reg_mr
#undef ibv_reg_mr_iova

/* The largest queue: four million completions. */
#define BALLAST_MAX (256 * MIB)

struct registration {
    struct ibv_mr *verbs;
    struct domain *domain;
    uint32_t key;
    uint64_t iova;
};

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    await_firmware();
    struct ibv_pd *verbs = REAL(ibv_alloc_pd)(context);
    if (!verbs)
        return NULL;
    LOCKED;
    struct domain *domain = allocate(sizeof(*domain));
    *domain = (struct domain){.verbs = verbs, .adapter = record_of(context)};
    domain->adapter->children++;
    record_add(domain);
    return verbs;
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
    await_firmware();
    LOCKED;
    struct domain *domain = record_of(pd);
    if (domain->children)
        return finding(EBUSY, "a protection domain is freed before %u of its objects",
                       domain->children);
    domain->adapter->children--;
    record_remove(domain);
    free(domain);
    return REAL(ibv_dealloc_pd)(pd);
}

static int by_key(const void *a, const void *b)
{
    const struct registration *first = a, *second = b;
    return (first->key > second->key) - (first->key < second->key);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
                                unsigned int access)
{
    if (length > layer_settings()->profile->max_mr_size) {
        finding(EINVAL, "a registration of %zu bytes is above max_mr_size", length);
        return NULL;
    }
    await_firmware();
    struct ibv_mr *verbs = REAL(ibv_reg_mr_iova2)(pd, addr, length, iova, access);
    if (!verbs)
        return NULL;
    if (access & IBV_ACCESS_RELAXED_ORDERING) {
        verbs->lkey |= KEY_RELAXED;
        verbs->rkey |= KEY_RELAXED;
    }
    LOCKED;
    struct registration *registration = allocate(sizeof(*registration));
    *registration = (struct registration){verbs, record_of(pd), verbs->lkey, iova};
    if (!tsearch(registration, &registration->domain->by_key, by_key))
        abort();
    registration->domain->children++;
    record_add(registration);
    return verbs;
}

struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
                               int access)
{
    return ibv_reg_mr_iova2(pd, addr, length, iova, access);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access)
{
    return ibv_reg_mr_iova2(pd, addr, length, (uintptr_t)addr, access);
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
    {
        LOCKED;
        struct registration *registration = record_of(mr);
        tdelete(registration, &registration->domain->by_key, by_key);
        registration->domain->children--;
        record_remove(registration);
        free(registration);
    }
    await_firmware();
    return REAL(ibv_dereg_mr)(mr);
}

const void *domain_resolve(const struct domain *domain, const struct ibv_sge *piece)
{
    struct registration **node =
        tfind(&(struct registration){.key = piece->lkey}, &domain->by_key, by_key);
    if (!node) {
        finding(EINVAL, "key 0x%x is not registered in the queue pair's domain", piece->lkey);
        return NULL;
    }
    const struct ibv_mr *verbs = (*node)->verbs;
    uint64_t offset = piece->addr - (*node)->iova;
    if (offset > verbs->length || piece->length > verbs->length - offset) {
        finding(EINVAL, "%u bytes at 0x%" PRIx64 " are outside their key", piece->length,
                piece->addr);
        return NULL;
    }
    return (const char *)verbs->addr + offset;
}

static void *ballast(void)
{
    static void *mapping;
    LOCKED;
    if (!mapping)
        mapping = mmap(NULL, BALLAST_MAX, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return mapping;
}

bool ballast_charge(const struct adapter *adapter, size_t size, struct ibv_mr **charge)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur == RLIM_INFINITY)
        return true;
    /* The kernel counts a page again each time that it is pinned, so one mapping serves all. */
    errno = ENOMEM;
    if (adapter->ballast_domain)
        *charge = REAL(ibv_reg_mr_iova2)(adapter->ballast_domain, ballast(), size, 0, 0);
    return *charge != NULL;
}

void ballast_refund(struct ibv_mr *charge)
{
    int earlier = errno;
    if (charge)
        REAL(ibv_dereg_mr)(charge);
    errno = earlier;
}

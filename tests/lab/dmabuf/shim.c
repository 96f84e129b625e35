/* Soft-RoCE cannot register a dma-buf. Preloaded in a daemon, this registers a memfd in its place,
 * through a mapping that the daemon never sees.
 *
 * DMABUF_FAULT plants a fault, on the device in DMABUF_FAULTY_DEVICE or else on all:
 *   refuse       no support, as on Soft-RoCE itself
 *   bad_reads    the adapter sees zeros in the first page
 *   lost_writes  what it writes never reaches the memfd
 *   no_room      nothing larger than a proof can be registered */
#include "common/gpu_proof.h"

#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/queue.h>

#define EXPORTED __attribute__((visibility("default")))
#define NEXT(name) ((typeof(name) *)dlsym(RTLD_NEXT, #name))

struct stand_in {
    struct ibv_mr *registration;
    void *base;
    size_t length;
    LIST_ENTRY(stand_in) link;
};

static LIST_HEAD(, stand_in) stand_ins;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static bool has_fault(const struct ibv_pd *domain, const char *name)
{
    const char *fault = getenv("DMABUF_FAULT");
    const char *device = getenv("DMABUF_FAULTY_DEVICE");
    return fault && strcmp(fault, name) == 0 &&
           (!device || strcmp(device, domain->context->device->name) == 0);
}

static struct ibv_mr *refuse(int cause)
{
    errno = cause;
    return NULL;
}

EXPORTED struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length,
                                          uint64_t iova, int fd, int access)
{
    if (has_fault(pd, "refuse"))
        return refuse(EOPNOTSUPP);
    if (fd < 0)
        return refuse(EBADF);
    if (has_fault(pd, "no_room") && length > GPU_PROOF_BYTES)
        return refuse(ENOMEM);
    int sharing = has_fault(pd, "lost_writes") ? MAP_PRIVATE : MAP_SHARED;
    void *base = mmap(NULL, length, PROT_READ | PROT_WRITE, sharing, fd, (off_t)offset);
    if (base == MAP_FAILED)
        return NULL;
    if (has_fault(pd, "bad_reads") &&
        mmap(base, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) ==
            MAP_FAILED)
        abort();
    struct ibv_mr *registration = NEXT(ibv_reg_mr_iova2)(pd, base, length, iova, (unsigned)access);
    if (!registration) {
        munmap(base, length);
        return NULL;
    }
    struct stand_in *stand_in = malloc(sizeof(*stand_in));
    if (!stand_in)
        abort();
    *stand_in = (struct stand_in){.registration = registration, .base = base, .length = length};
    pthread_mutex_lock(&lock);
    LIST_INSERT_HEAD(&stand_ins, stand_in, link);
    pthread_mutex_unlock(&lock);
    return registration;
}

EXPORTED int ibv_dereg_mr(struct ibv_mr *mr)
{
    struct stand_in *stand_in;
    pthread_mutex_lock(&lock);
    LIST_FOREACH (stand_in, &stand_ins, link)
        if (stand_in->registration == mr)
            break;
    if (stand_in)
        LIST_REMOVE(stand_in, link);
    pthread_mutex_unlock(&lock);
    int failure = NEXT(ibv_dereg_mr)(mr);
    if (stand_in)
        munmap(stand_in->base, stand_in->length);
    free(stand_in);
    return failure;
}

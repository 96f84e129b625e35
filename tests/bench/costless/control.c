/* Listing and querying the adapters, and making their objects. */
#include "daemon/transport/verbs/device.h"
#include "daemon/transport/verbs/library.h"
#include "tests/bench/costless/adapters.h"
#include "tests/bench/costless/objects.h"

#include <endian.h>
#include <err.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#undef ibv_query_port

#define SPEED_NDR 128
#define WIDTH_4X 2
#define DEFAULT_PARTITION 0xffff

int64_t costless_command_time;
void *costless_objects[OBJECTS_MAX];
pthread_mutex_t costless_lock = PTHREAD_MUTEX_INITIALIZER;
static struct ibv_device devices[COSTLESS_ADAPTERS];
static struct ibv_device *listed[COSTLESS_ADAPTERS + 1];

/* The daemon tries a device's node before it opens the device. The linker sends that call here. */
/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
int __wrap_open(const char *path, int flags, ...);
int __wrap_open(const char *path, int flags, ...)
{
    va_list arguments;
    va_start(arguments, flags);
    mode_t mode = flags & O_CREAT ? va_arg(arguments, mode_t) : 0;
    va_end(arguments);
    bool is_node = strncmp(path, DEVICE_NODE_FOLDER, strlen(DEVICE_NODE_FOLDER)) == 0;
    return openat(AT_FDCWD, is_node ? "/dev/null" : path, flags, mode);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

const char *verbs_library_problem(void)
{
    return "";
}

static void *allocate(size_t size)
{
    void *memory = calloc(1, size);
    if (!memory)
        errx(EXIT_FAILURE, "out of memory");
    return memory;
}

static void run_command(struct ibv_context *context)
{
    if (!costless_command_time)
        return;
    pthread_mutex_lock(&context->mutex);
    nanosleep(&(struct timespec){costless_command_time / SECOND, costless_command_time % SECOND},
              NULL);
    pthread_mutex_unlock(&context->mutex);
}

/* A number is never used again, so a late write cannot reach a newer object. */
static uint32_t enter(void *object)
{
    static uint32_t last;
    pthread_mutex_lock(&costless_lock);
    uint32_t number = ++last;
    if (number == OBJECTS_MAX)
        errx(EXIT_FAILURE, "costless adapters make at most %d objects", OBJECTS_MAX);
    costless_objects[number] = object;
    pthread_mutex_unlock(&costless_lock);
    return number;
}

static int destroy(struct ibv_context *context, uint32_t number)
{
    run_command(context);
    pthread_mutex_lock(&costless_lock);
    free(costless_objects[number]);
    costless_objects[number] = NULL;
    pthread_mutex_unlock(&costless_lock);
    return 0;
}

static unsigned mask_for(unsigned entries)
{
    return UINT32_MAX >> __builtin_clz(entries | 1);
}

__attribute__((constructor)) static void name_devices(void)
{
    for (int i = 0; i < COSTLESS_ADAPTERS; i++) {
        devices[i] =
            (struct ibv_device){.node_type = IBV_NODE_CA, .transport_type = IBV_TRANSPORT_IB};
        snprintf(devices[i].name, sizeof(devices[i].name), "costless%d", i);
        listed[i] = &devices[i];
    }
}

struct ibv_device **ibv_get_device_list(int *num_devices)
{
    if (num_devices)
        *num_devices = COSTLESS_ADAPTERS;
    return listed;
}

void ibv_free_device_list(struct ibv_device **list)
{
    (void)list;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
    struct ibv_context *context = allocate(sizeof(*context));
    *context = (struct ibv_context){.device = device,
                                    .ops = costless_traffic,
                                    .async_fd = eventfd(0, EFD_CLOEXEC),
                                    .num_comp_vectors = 1,
                                    .mutex = PTHREAD_MUTEX_INITIALIZER};
    if (context->async_fd < 0)
        err(EXIT_FAILURE, "cannot open a costless adapter");
    return context;
}

int ibv_close_device(struct ibv_context *context)
{
    close(context->async_fd);
    free(context);
    return 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device_attr)
{
    run_command(context);
    *device_attr = (struct ibv_device_attr){.max_mr_size = UINT64_MAX,
                                            .max_qp = OBJECTS_MAX,
                                            .max_qp_wr = 32768,
                                            .max_sge = 30,
                                            .max_cqe = 4194303,
                                            .max_pkeys = 1,
                                            .phys_port_cnt = 1};
    return 0;
}

static uint16_t lid_of(const struct ibv_context *context)
{
    return (uint16_t)(context->device - devices + 1);
}

/* The header's macro passes a whole ibv_port_attr. */
int ibv_query_port(struct ibv_context *context, uint8_t port_num,
                   struct _compat_ibv_port_attr *port_attr)
{
    (void)port_num;
    run_command(context);
    *(struct ibv_port_attr *)port_attr = (struct ibv_port_attr){
        .state = IBV_PORT_ACTIVE,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = IBV_MTU_4096,
        .gid_tbl_len = 1,
        .max_msg_sz = GIB,
        .pkey_tbl_len = 1,
        .lid = lid_of(context),
        .active_width = WIDTH_4X,
        .active_speed = SPEED_NDR,
        .link_layer = IBV_LINK_LAYER_INFINIBAND,
    };
    return 0;
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries,
                             size_t max_entries, uint32_t flags, size_t entry_size)
{
    (void)max_entries, (void)flags, (void)entry_size;
    *entries = (struct ibv_gid_entry){
        .gid.global = {htobe64(0xfe80ULL << 48), htobe64(lid_of(context))},
        .port_num = 1,
        .gid_type = IBV_GID_TYPE_IB,
    };
    return 1;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port_num, int index, __be16 *pkey)
{
    (void)context, (void)port_num, (void)index;
    *pkey = DEFAULT_PARTITION;
    return 0;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    run_command(context);
    struct ibv_pd *domain = allocate(sizeof(*domain));
    domain->context = context;
    return domain;
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
    free(pd);
    return 0;
}

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova,
                                 int fd, int access)
{
    (void)pd, (void)offset, (void)length, (void)iova, (void)fd, (void)access;
    errno = EOPNOTSUPP;
    return NULL;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
                                unsigned access)
{
    run_command(pd->context);
    struct costless_registration *registration = allocate(sizeof(*registration));
    *registration = (struct costless_registration){
        .verbs = {.context = pd->context, .pd = pd, .addr = addr, .length = length},
        .iova = iova,
        .is_written = !(access & IBV_ACCESS_RELAXED_ORDERING),
    };
    registration->verbs.lkey = registration->verbs.rkey = enter(registration);
    return &registration->verbs;
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
    return destroy(mr->context, mr->lkey);
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
    struct costless_channel *channel = allocate(sizeof(*channel));
    channel->verbs.context = context;
    channel->verbs.fd = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE);
    if (channel->verbs.fd < 0)
        err(EXIT_FAILURE, "cannot make a completion channel");
    TAILQ_INIT(&channel->due);
    return &channel->verbs;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
    close(channel->fd);
    free(channel);
    return 0;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int cqe, void *cq_context,
                             struct ibv_comp_channel *channel, int comp_vector)
{
    (void)comp_vector;
    run_command(context);
    unsigned mask = mask_for(cqe);
    struct costless_queue *queue = allocate(sizeof(*queue) + (mask + 1) * sizeof(*queue->entries));
    queue->verbs = (struct ibv_cq){
        .context = context, .channel = channel, .cq_context = cq_context, .cqe = (int)mask};
    queue->mask = mask;
    return &queue->verbs;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
    run_command(cq->context);
    struct costless_queue *queue = (struct costless_queue *)cq;
    pthread_mutex_lock(&costless_lock);
    if (queue->is_due)
        costless_take_event(queue);
    pthread_mutex_unlock(&costless_lock);
    free(queue);
    return 0;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr)
{
    run_command(pd->context);
    unsigned mask = mask_for(qp_init_attr->cap.max_recv_wr);
    struct costless_pair *pair = allocate(sizeof(*pair) + (mask + 1) * sizeof(*pair->receive_ids));
    pair->verbs = (struct ibv_qp){.context = pd->context,
                                  .qp_context = qp_init_attr->qp_context,
                                  .pd = pd,
                                  .send_cq = qp_init_attr->send_cq,
                                  .recv_cq = qp_init_attr->recv_cq,
                                  .qp_type = qp_init_attr->qp_type};
    pair->mask = mask;
    pair->verbs.qp_num = enter(pair);
    return &pair->verbs;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
    run_command(qp->context);
    pthread_mutex_lock(&costless_lock);
    if (attr_mask & IBV_QP_STATE)
        qp->state = attr->qp_state;
    if (attr_mask & IBV_QP_DEST_QPN)
        ((struct costless_pair *)qp)->peer = attr->dest_qp_num % OBJECTS_MAX;
    pthread_mutex_unlock(&costless_lock);
    return 0;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
    return destroy(qp->context, qp->qp_num);
}

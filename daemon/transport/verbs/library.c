#include "daemon/transport/verbs/library.h"

#include "common/util.h"

#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>

/* The header hides these two functions behind macros. */
#undef ibv_query_port
#undef ibv_reg_mr_iova

/* The result, name, parameters and arguments of each call that is passed on unchanged. */
/* clang-format off */
#define PLAIN_CALLS(X) \
    X(void, ibv_ack_async_event, (struct ibv_async_event *event), (event)) \
    X(void, ibv_ack_cq_events, (struct ibv_cq *cq, unsigned nevents), (cq, nevents)) \
    X(struct ibv_pd *, ibv_alloc_pd, (struct ibv_context *context), (context)) \
    X(int, ibv_close_device, (struct ibv_context *context), (context)) \
    X(struct ibv_comp_channel *, ibv_create_comp_channel, (struct ibv_context *context), \
      (context)) \
    X(struct ibv_cq *, ibv_create_cq, (struct ibv_context *context, int cqe, void *cq_context, \
      struct ibv_comp_channel *channel, int comp_vector), \
      (context, cqe, cq_context, channel, comp_vector)) \
    X(struct ibv_qp *, ibv_create_qp, (struct ibv_pd *pd, struct ibv_qp_init_attr *qp_init_attr), \
      (pd, qp_init_attr)) \
    X(int, ibv_dealloc_pd, (struct ibv_pd *pd), (pd)) \
    X(int, ibv_dereg_mr, (struct ibv_mr *mr), (mr)) \
    X(int, ibv_destroy_comp_channel, (struct ibv_comp_channel *channel), (channel)) \
    X(int, ibv_destroy_cq, (struct ibv_cq *cq), (cq)) \
    X(int, ibv_destroy_qp, (struct ibv_qp *qp), (qp)) \
    X(const char *, ibv_event_type_str, (enum ibv_event_type event), (event)) \
    X(void, ibv_free_device_list, (struct ibv_device **list), (list)) \
    X(int, ibv_get_async_event, (struct ibv_context *context, struct ibv_async_event *event), \
      (context, event)) \
    X(int, ibv_get_cq_event, (struct ibv_comp_channel *channel, struct ibv_cq **cq, \
      void **cq_context), (channel, cq, cq_context)) \
    X(int, ibv_modify_qp, (struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask), \
      (qp, attr, attr_mask)) \
    X(struct ibv_context *, ibv_open_device, (struct ibv_device *device), (device)) \
    X(int, ibv_query_device, (struct ibv_context *context, struct ibv_device_attr *device_attr), \
      (context, device_attr)) \
    X(int, ibv_query_gid, (struct ibv_context *context, uint8_t port_num, int index, \
      union ibv_gid *gid), (context, port_num, index, gid)) \
    X(int, ibv_query_port, (struct ibv_context *context, uint8_t port_num, \
      struct _compat_ibv_port_attr *port_attr), (context, port_num, port_attr)) \
    X(int, ibv_query_pkey, (struct ibv_context *context, uint8_t port_num, int index, \
      __be16 *pkey), (context, port_num, index, pkey)) \
    X(const char *, ibv_wc_status_str, (enum ibv_wc_status status), (status))
/* clang-format on */

#define POINTER_TO(result, name, ...) typeof(name) *(name);
static struct {
    PLAIN_CALLS(POINTER_TO)
    typeof(ibv_get_device_list) *ibv_get_device_list;
    typeof(ibv_reg_mr_iova) *ibv_reg_mr_iova;
    typeof(ibv_reg_mr_iova2) *ibv_reg_mr_iova2;         /* NULL before rdma-core 28 */
    typeof(_ibv_query_gid_table) *_ibv_query_gid_table; /* NULL before rdma-core 32 */
    typeof(ibv_reg_dmabuf_mr) *ibv_reg_dmabuf_mr;       /* NULL before rdma-core 34 */
} host;

static char problem[512];

const char *verbs_library_problem(void)
{
    return problem;
}

/* The whole process is searched, so that a preloaded layer comes first, as it would at a link. */
static void *find(const char *name, bool is_needed)
{
    void *function = dlsym(RTLD_DEFAULT, name);
    if (!function && is_needed)
        snprintf(problem, sizeof(problem),
                 "libibverbs is too old, as it lacks %s: install rdma-core 28 or later", name);
    return function;
}

static void open_library(void)
{
    if (!dlopen("libibverbs.so.1", RTLD_NOW | RTLD_GLOBAL)) {
        snprintf(problem, sizeof(problem), "RDMA needs rdma-core's libibverbs (%s)", dlerror());
        return;
    }
#define FIND_NEEDED(result, name, ...) host.name = find(#name, true);
    PLAIN_CALLS(FIND_NEEDED)
    host.ibv_get_device_list = find("ibv_get_device_list", true);
    host.ibv_reg_mr_iova = find("ibv_reg_mr_iova", true);
    host.ibv_reg_mr_iova2 = find("ibv_reg_mr_iova2", false);
    host._ibv_query_gid_table = find("_ibv_query_gid_table", false);
    host.ibv_reg_dmabuf_mr = find("ibv_reg_dmabuf_mr", false);
}

/* Were these exported, the search would find them instead of the host's. */
#define UNEXPORTED __attribute__((visibility("hidden")))

#define PASS_ON(result, name, parameters, arguments) \
    UNEXPORTED result name parameters                \
    {                                                \
        return host.name arguments;                  \
    }
PLAIN_CALLS(PASS_ON)

UNEXPORTED struct ibv_device **ibv_get_device_list(int *num_devices)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_library);
    if (!*problem)
        return host.ibv_get_device_list(num_devices);
    errno = ELIBACC;
    return NULL;
}

/* The older call knows no optional flags, such as relaxed ordering, which only add speed. */
UNEXPORTED struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length,
                                           uint64_t iova, unsigned access)
{
    if (host.ibv_reg_mr_iova2)
        return host.ibv_reg_mr_iova2(pd, addr, length, iova, access);
    return host.ibv_reg_mr_iova(pd, addr, length, iova, (int)(access & ~IBV_ACCESS_OPTIONAL_RANGE));
}

UNEXPORTED struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length,
                                            uint64_t iova, int fd, int access)
{
    if (host.ibv_reg_dmabuf_mr)
        return host.ibv_reg_dmabuf_mr(pd, offset, length, iova, fd, access);
    errno = EOPNOTSUPP;
    return NULL;
}

static enum ibv_gid_type roce_version(const struct ibv_context *context, unsigned port, int index)
{
    char path[PATH_MAX], type[16] = "";
    snprintf(path, sizeof(path), "%s/ports/%u/gid_attrs/types/%d", context->device->ibdev_path,
             port, index);
    FILE *file = fopen(path, "re");
    bool is_v2 = file && fgets(type, sizeof(type), file) && strcmp(type, "RoCE v2\n") == 0;
    if (file)
        fclose(file);
    return is_v2 ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_ROCE_V1;
}

static size_t query_gids_of_port(struct ibv_context *context, uint8_t port,
                                 struct ibv_gid_entry *entries, size_t room)
{
    struct ibv_port_attr attributes = {0};
    if (___ibv_query_port(context, port, &attributes) != 0)
        return 0;
    size_t count = 0;
    for (int index = 0; index < attributes.gid_tbl_len && count < room; index++) {
        union ibv_gid gid;
        if (ibv_query_gid(context, port, index, &gid) != 0 ||
            !(gid.global.subnet_prefix | gid.global.interface_id))
            continue;
        bool is_roce = attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
        entries[count++] = (struct ibv_gid_entry){
            .gid = gid,
            .gid_index = (uint32_t)index,
            .port_num = port,
            .gid_type = is_roce ? roce_version(context, port, index) : IBV_GID_TYPE_IB,
        };
    }
    return count;
}

/* An older library is asked for one GID at a time, which leaves ndev_ifindex at 0. */
UNEXPORTED ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries,
                                        size_t max_entries, uint32_t flags, size_t entry_size)
{
    if (host._ibv_query_gid_table)
        return host._ibv_query_gid_table(context, entries, max_entries, flags, entry_size);
    struct ibv_device_attr device;
    int failure = ibv_query_device(context, &device);
    if (failure)
        return -failure;
    size_t count = 0;
    for (unsigned port = 1; port <= device.phys_port_cnt; port++)
        count += query_gids_of_port(context, (uint8_t)port, entries + count, max_entries - count);
    return (ssize_t)count;
}
